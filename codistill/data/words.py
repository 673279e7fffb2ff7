"""Tokenising that looks each word up only once."""

from collections.abc import Sequence
from itertools import chain

from codistill.data.vocabulary import Vocabulary

_MOST_CHARACTERS = 1 << 21


class WordCache:
    """No step of BERT's tokenizer looks across a space, so a word's ids are always the same."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.text_tokenizer()
        self._ids: dict[str, list[int]] = {}
        self._characters = 0

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        if self._characters > _MOST_CHARACTERS:
            self._ids, self._characters = {}, 0
        split = [sentence.split(" ") for sentence in sentences]
        new = list(set(chain.from_iterable(split)).difference(self._ids))
        encodings = self._tokenizer.encode_batch_fast(new)
        self._ids.update(zip(new, (encoding.ids for encoding in encodings), strict=True))
        self._characters += sum(map(len, new))
        return [list(chain.from_iterable(map(self._ids.__getitem__, words))) for words in split]

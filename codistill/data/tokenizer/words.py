"""Tokenising that looks each word up only once."""

from array import array
from collections.abc import Sequence
from itertools import chain

from codistill.data.tokenizer.vocabulary import Vocabulary

_MOST_CHARACTERS = 1 << 21


class WordCache:
    """No step of BERT's tokenizer looks across a space, so a word's ids are always the same.

    Other tokenizers may, so they are given whole sentences.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.text_tokenizer()
        self._by_word = vocabulary.is_plain
        self._space = "" if vocabulary.is_wordpiece else " "  # A sentence follows another.
        self._ids: dict[str, bytes] = {}
        self._characters = 0

    def encode(self, sentences: Sequence[str]) -> list[array]:
        if not self._by_word:
            encodings = self._tokenizer.encode_batch_fast([self._space + s for s in sentences])
            return [array("i", encoding.ids) for encoding in encodings]
        if self._characters > _MOST_CHARACTERS:
            self._ids, self._characters = {}, 0
        split = [sentence.split(" ") for sentence in sentences]
        new = list(set(chain.from_iterable(split)).difference(self._ids))
        encodings = self._tokenizer.encode_batch_fast(new)
        for word, encoding in zip(new, encodings, strict=True):
            self._ids[word] = array("i", encoding.ids).tobytes()
        self._characters += sum(map(len, new))
        return [array("i", b"".join(map(self._ids.__getitem__, words))) for words in split]

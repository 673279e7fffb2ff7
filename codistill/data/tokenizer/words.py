"""Tokenising that looks each word up only once."""

import json
import re
from array import array
from collections.abc import Callable, Sequence
from itertools import chain

from codistill.data.tokenizer.vocabulary import Vocabulary

_MOST_CHARACTERS = 1 << 21
# Python takes four control characters for white space, and the tokenizers library does not.
_SPACE_AND_WORD = re.compile(r"[^\S\x1c-\x1f]*+[\S\x1c-\x1f]+|\s+")


class WordCache:
    """In BERT's tokenizer and in byte-level BPE, a word's ids are always the same.

    Other tokenizers may look across a space, so they are given whole sentences.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.text_tokenizer()
        self._split = _splitter(vocabulary)
        self._ids: dict[str, bytes] = {}
        self._characters = 0

    def encode(self, sentences: Sequence[str]) -> list[array]:
        if not self._split:
            encodings = self._tokenizer.encode_batch_fast(list(sentences))
            return [array("i", encoding.ids) for encoding in encodings]
        if self._characters > _MOST_CHARACTERS:
            self._ids, self._characters = {}, 0
        split = list(map(self._split, sentences))
        new = list(set(chain.from_iterable(split)).difference(self._ids))
        encodings = self._tokenizer.encode_batch_fast(new)
        for word, encoding in zip(new, encodings, strict=True):
            self._ids[word] = array("i", encoding.ids).tobytes()
        self._characters += sum(map(len, new))
        return [array("i", b"".join(map(self._ids.__getitem__, words))) for words in split]


def _splitter(vocabulary: Vocabulary) -> Callable[[str], list[str]] | None:
    if vocabulary.is_plain:
        return lambda text: text.split(" ")
    parts = json.loads(vocabulary.definition)
    steps = parts["pre_tokenizer"] or {}
    by_word = (
        parts["normalizer"] in (None, {"type": "NFC"}, {"type": "Lowercase"})
        and steps.get("type") == "ByteLevel"
        and steps["use_regex"]
        and not steps["add_prefix_space"]
        and not any(
            token["rstrip"] or token["single_word"] or re.search(r"\S\s", token["content"])
            for token in parts["added_tokens"]
        )
    )
    return _SPACE_AND_WORD.findall if by_word else None

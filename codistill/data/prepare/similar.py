"""Comparing texts by their shingles: runs of five words, whatever the case and punctuation."""

import re
import string
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, groupby

import numpy as np
from scipy.sparse import csr_array

from codistill.data.prepare.spool import Passage

_WORDS = 5
_COPIED_SHARE = 0.4
"""Changing one word in ten leaves about 60% of a text's shingles."""
# A large corpus has most short phrases by chance, so a few shingles in common prove nothing.
_FEWEST_IN_PASSAGE, _FEWEST_IN_LINE = 4, 8
_FILTER_BITS = 23

_PUNCTUATION = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_WIDE_PUNCTUATION = re.compile(rb"\xe2[\x80\x81].")  # Curly quotes, dashes and thin spaces.
_NO_BREAK_SPACE = "\u00a0".encode()
# In Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, each character counts as a word.
_UNSPACED_RUN = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]+")
_UNSPACED_LEADS = b"\xe0\xe1\xe3\xe4\xe5\xe6\xe7\xe8\xe9"
"""Their first bytes in UTF-8, which are far quicker to look for."""


def shingles(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of each text's shingles, end to end, and the bounds of each text among them."""
    words = list(map(_words, texts))
    counts = np.fromiter(map(len, words), np.int64, len(words))
    codes = np.fromiter(map(zlib.crc32, chain.from_iterable(words)), np.uint64, counts.sum())
    hashes = codes
    for _ in range(_WORDS - 1):
        codes = codes[1:]
        hashes = mixed(hashes[:-1]) + codes
    bounds = np.concatenate([[0], (counts - _WORDS + 1).cumsum()])
    owners = np.repeat(np.arange(len(texts)), np.diff(bounds))
    return mixed(hashes[np.arange(len(owners)) + (_WORDS - 1) * owners]), bounds


def mixed(hashes: np.ndarray) -> np.ndarray:
    """Other 64-bit hashes, whose order says nothing of these."""
    hashes = hashes * np.uint64(0x9E3779B97F4A7C15)
    return (hashes ^ hashes >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


def _words(text: str) -> list[bytes]:
    """A text with too few for a shingle is padded."""
    plain = text.lower().encode()
    if not text.isascii():
        if any(lead in plain for lead in _UNSPACED_LEADS):
            plain = _UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", text.lower()).encode()
        plain = _WIDE_PUNCTUATION.sub(b" ", plain).replace(_NO_BREAK_SPACE, b" ")
    words = plain.translate(_PUNCTUATION).split() or [text.encode()]
    return words if len(words) >= _WORDS else words + [b""] * (_WORDS - len(words))


class HeldOut:
    """The held-out passages, and which of them, and of their lines, the training text has too.

    These are its items: first the passages, and then the lines.
    """

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages = passages
        texts = [passage.text for passage in passages]
        items = texts + [line for text in texts for line in text.split("\n")]
        hashes, bounds = shingles(items)
        self._hashes, places = np.unique(hashes, return_inverse=True)
        owners = np.repeat(np.arange(len(items)), np.diff(bounds))
        self._items = _ones(places, owners, (len(self._hashes), len(items)))
        sizes = self._items.sum(0)
        fewest = np.where(np.arange(len(items)) < len(texts), _FEWEST_IN_PASSAGE, _FEWEST_IN_LINE)
        self._needed = np.maximum(_COPIED_SHARE * sizes, np.minimum(fewest, sizes))
        self._filter = np.zeros(1 << _FILTER_BITS, bool)  # It saves most of the binary searches.
        self._filter[self._hashes >> np.uint64(64 - _FILTER_BITS)] = True

    def copied_in(self, passages: Sequence[Passage]) -> set[int]:
        """The items of which any one of these passages holds a copy or a near copy."""
        if not self.passages:
            return set()
        hashes, bounds = shingles([passage.text for passage in passages])
        (likely,) = self._filter[hashes >> np.uint64(64 - _FILTER_BITS)].nonzero()
        places = self._hashes.searchsorted(hashes[likely]).clip(max=len(self._hashes) - 1)
        found = self._hashes[places] == hashes[likely]
        owners = bounds.searchsorted(likely[found], "right") - 1
        common = _ones(owners, places[found], (len(passages), len(self._hashes))) @ self._items
        return set(common.indices[common.data >= self._needed[common.indices]].tolist())

    def without(self, copied: set[int]) -> Iterator[Passage]:
        """A passage is split where it loses lines."""
        item = len(self.passages)
        for number, passage in enumerate(self.passages):
            lines = list(enumerate(passage.text.split("\n"), item))
            item += len(lines)
            for lost, run in groupby(lines, lambda line: line[0] in copied):
                text = "\n".join(line for _, line in run)
                if text.strip() and not lost and number not in copied:
                    yield passage._replace(text=text)


def _ones(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape).astype(np.int32)

"""Cutting documents into passages, and choosing those to hold out.

Both depend on the text alone: not on the shards' format, the tokenizer, the seed, or the files'
names and order. So no model is scored on its training text, whichever shards are used for that.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import chain

import numpy as np

from codistill.data.prepare.spool import Excerpt
from codistill.data.text.documents import Document

PASSAGE_CHARACTERS = 8192
"""The usual length of a passage, which is several times that of a row."""
MAX_HELD_OUT_BYTES = 2 << 20

_SHORTEST_PASSAGE = 256
_LONGEST_WHOLE_DOCUMENT = 1 << 17
_LONGEST_WORD = 1 << 14
# A passage ends where a word does, since no tokenizer joins a word to the space after it.
_LINE = re.compile(r"\s*+[^\n]*\S|\s+")
_SENTENCE_END = re.compile(r"[.!?…।](?=\s)|[。！？](?=\w)")  # noqa: RUF001
_WORD_END = re.compile(r"\S(?=\s)")


def excerpts(documents: Iterable[Document]) -> Iterator[Excerpt]:
    """Each document's paragraphs, a line each, in passages that add up to it.

    A document's passages share one lot, so that it is held out whole. A book, or a large part of
    a small corpus, would be a poor sample, so each of its passages has a lot of its own.
    """
    documents, total = _measured(iter(documents), 10 * _LONGEST_WHOLE_DOCUMENT)
    longest_whole = total // 10
    # It is a power of two, so that a little more text or white space seldom changes it.
    short_passage = min(max(2 ** total.bit_length() // 64, _SHORTEST_PASSAGE), PASSAGE_CHARACTERS)
    for number, (paragraphs, layout, _) in enumerate(documents):
        start = _take(paragraphs, longest_whole)
        if sum(map(len, start)) > longest_whole:
            for text in _passages(chain(start, paragraphs), short_passage):
                yield Excerpt(text, number, layout, _lot(text))
        elif whole := "\n".join(start):
            lot, short = _lot(whole), len(whole) < 2 * PASSAGE_CHARACTERS
            for text in [whole] if short else _passages(start, PASSAGE_CHARACTERS):
                yield Excerpt(text, number, layout, lot)


def hold_out(index: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The spool's held-out entries, and its training entries.

    The lots in the lowest `fraction` of their range are held out, so more text does not change a
    document's side. That line moves only if it gives under half or over twice the wanted amount.
    """
    lots, places = np.unique(index["lot"], return_inverse=True)
    if not fraction or len(lots) < 3:
        return index[:0], index
    sizes = np.bincount(places, index["size"])
    total = sizes.sum()
    wanted = min(fraction * total, MAX_HELD_OUT_BYTES)
    # A document with very many copies, or a very long one, would crowd out all the others.
    usual = sizes <= min(max(wanted, 2 * np.median(sizes)), total / 3)
    lots, amounts = lots[usual], sizes[usual].cumsum()
    most = np.searchsorted(amounts, min(2 * wanted, total / 2, MAX_HELD_OUT_BYTES), side="right")
    least = np.searchsorted(amounts, wanted / 2) + 1
    count = min(max(np.count_nonzero(lots < fraction * 2.0**64), int(least)), int(most))
    # Random pairs need two passages.
    count = max(count, 1, np.count_nonzero(amounts[:2] <= total / 5))
    chosen = np.isin(index["lot"], lots[:count])
    return index[chosen], index[~chosen]


def _lot(text: str) -> int:
    """Copies that differ only in their spaces and line breaks have the same one."""
    letters = text.encode().translate(None, b" \t\r\n")
    return int.from_bytes(blake2b(letters, digest_size=8).digest(), "little")


def _take(paragraphs: Iterator[str], characters: int) -> list[str]:
    """The first paragraphs, up to the one that passes this many characters."""
    taken = []
    for paragraph in paragraphs:
        taken.append(paragraph)
        if (characters := characters - len(paragraph)) < 0:
            break
    return taken


def _measured(documents: Iterator[Document], most: int) -> tuple[Iterator[Document], int]:
    """The same documents, and how many characters they have, counting no further than `most`."""
    seen, total = [], 0
    for document in documents:
        start = _take(document.paragraphs, most - total)
        seen.append(document._replace(paragraphs=chain(start, document.paragraphs)))
        if (total := total + sum(map(len, start))) > most:
            break
    return chain(seen, documents), min(total, most)


def _passages(paragraphs: Iterable[str], size: int) -> Iterator[str]:
    """A line's hash says whether a passage ends there, so that an edit moves only nearby cuts."""
    passage, length = "", 0
    for number, paragraph in enumerate(paragraphs):
        for line in _LINE.findall(f"\n{paragraph}" if number else paragraph):
            for part in _bounded(line, size):
                words = part.strip()
                passage, length = passage + part, length + len(words)
                drawn = zlib.crc32(words.encode()) % size < 2 * len(words)
                if length >= (size // 2 if drawn else 2 * size):
                    yield passage
                    passage, length = "", 0
    if passage:
        yield passage


def _bounded(line: str, size: int) -> Iterator[str]:
    """Cut a long line after a sentence, or else after a word."""
    start = 0
    while len(line) - start > 2 * size:
        first = start + size // 2
        end = _SENTENCE_END.search(line, first, first + size)
        end = end or _WORD_END.search(line, first, first + _LONGEST_WORD)
        stop = end.end() if end else min(first + _LONGEST_WORD, len(line))
        yield line[start:stop]
        start = stop
    if start < len(line):
        yield line[start:]

"""Cutting documents into passages, and choosing those to hold out.

Neither depends on the shards' format, the tokenizer or the seed. So no model is scored on its
training text, whichever shards are used for that.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter

import numpy as np

from codistill.data.prepare.similar import mixed, shingles
from codistill.data.prepare.spool import Passage
from codistill.data.text.documents import Document

PASSAGE_CHARACTERS = 8192
"""The usual length of a passage, which is several times that of a row."""
MAX_HELD_OUT_BYTES = 2 << 20

_BATCH_CHARACTERS = 1 << 20
_SHORTEST_PASSAGE = 256
_LONGEST_WHOLE_DOCUMENT = 1 << 17
_LONGEST_WORD = 1 << 14
# A passage ends where a word does, since no tokenizer joins a word to the space after it.
_LINE = re.compile(r"\s*+[^\n]*\S|\s+")
_SENTENCE_END = re.compile(r"[.!?…।](?=\s)|[。！？](?=\w)")  # noqa: RUF001
_WORD_END = re.compile(r"\S(?=\s)")


def measure(documents: Iterable[Document]) -> int:
    """The characters in the corpus, counting no further than makes a difference to `passages`."""
    total, most = 0, 10 * _LONGEST_WHOLE_DOCUMENT
    for document in documents:
        if (total := total + sum(map(len, _take(document.paragraphs, most - total)))) > most:
            return most
    return total


def passages(documents: Iterable[Document], measured: int, first: int = 0) -> Iterator[Passage]:
    """Each document's paragraphs, a line each, in passages that add up to it.

    A document is one unit. A book, or a large part of a small corpus, would be a poor sample, so
    each of its passages is a unit. They are numbered from `first`.
    """
    longest_whole = measured // 10
    # It is a power of two, so that a little more text or white space seldom changes it.
    short = min(max(2 ** measured.bit_length() // 64, _SHORTEST_PASSAGE), PASSAGE_CHARACTERS)
    number = first
    for paragraphs, layout, _ in documents:
        start, document = _take(paragraphs, longest_whole), number
        length = sum(map(len, start))
        texts: Iterable[str]
        if book := length > longest_whole:
            texts = _cut(chain(start, paragraphs), short)
        elif length < 2 * PASSAGE_CHARACTERS:
            texts = ["\n".join(start)]
        else:
            texts = _cut(start, PASSAGE_CHARACTERS)
        for text in texts:
            yield Passage(text, layout, document, number, number if book else document)
            number += 1


def batched(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Whole units, about a megabyte at a time."""
    batch: list[Passage] = []
    size = 0
    for passage in passages:
        if size > _BATCH_CHARACTERS and passage.unit != batch[-1].unit:
            yield batch
            batch, size = [], 0
        batch.append(passage)
        size += len(passage.text)
    if batch:
        yield batch


def units(batch: Iterable[Passage]) -> dict[int, str]:
    """The text of each."""
    runs = groupby(batch, attrgetter("unit"))
    return {unit: "".join(passage.text for passage in run) for unit, run in runs}


def with_lots(passages: Iterable[Passage]) -> Iterator[Passage]:
    """A unit's lot comes from its lowest shingle, so copies share one, and most near copies do."""
    for batch in batched(passages):
        texts = units(batch)
        hashes, bounds = shingles(list(texts.values()))
        lowest = np.minimum.reduceat(hashes, bounds[:-1])
        lots = dict(zip(texts, mixed(lowest).tolist(), strict=True))
        yield from (passage._replace(lot=lots[passage.unit]) for passage in batch)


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


def _take(paragraphs: Iterator[str], characters: int) -> list[str]:
    """The first paragraphs, up to the one that passes this many characters."""
    taken = []
    for paragraph in paragraphs:
        taken.append(paragraph)
        if (characters := characters - len(paragraph)) < 0:
            break
    return taken


def _cut(paragraphs: Iterable[str], size: int) -> Iterator[str]:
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

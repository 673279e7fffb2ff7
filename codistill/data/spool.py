"""Passages of text, kept in a scratch file so that they can be shuffled without the memory."""

from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Several times the longest sequence, and the same for every --max_seq_length, so that shards
# for both phases hold out the same text.
PASSAGE_CHARACTERS = 8192

INDEX = np.dtype([("key", "u8"), ("offset", "u8"), ("size", "u8"), ("document", "u8")])
"""One passage: a seeded hash of its text, where it lies in the spool, and its document."""


class Passage(NamedTuple):
    """A stretch of one document."""

    text: str
    document: int
    start: int
    stop: int
    """Where it lies in the spool. The passage that continues it starts here."""


def write_spool(passages: Iterable[tuple[int, str]], path: Path, seed: int) -> np.ndarray:
    """Store passages, each given with its document. Return the index, shuffled by key."""
    index, salt = array("Q"), str(seed).encode()
    with path.open("wb") as spool:
        for document, passage in passages:
            text = passage.encode(errors="ignore")
            key = int.from_bytes(blake2b(text, digest_size=8, key=salt).digest(), "little")
            index.extend((key, spool.tell(), len(text), document))
            spool.write(text)
    entries = np.frombuffer(index, INDEX)
    entries.sort(order=["key", "offset"])
    return entries


def sentence_passages(sentences: Iterable[str | None]) -> Iterator[tuple[int, str]]:
    """From sentences, among which None ends a document, to passages with a sentence a line."""
    passage: list[str] = []
    document = size = 0
    for sentence in sentences:
        for part in _bounded(sentence) if sentence else [None]:
            if part:
                passage.append(part)
                size += len(part)
            if passage and (part is None or size >= PASSAGE_CHARACTERS):
                yield document, "\n".join(passage)
                passage, size = [], 0
        document += sentence is None


def _bounded(sentence: str) -> Iterator[str]:
    """Text with no punctuation can be one enormous sentence; cut that at spaces."""
    start = 0
    while len(sentence) - start > PASSAGE_CHARACTERS:
        limit = start + PASSAGE_CHARACTERS
        stop = sentence.rfind(" ", start, limit) + 1 or limit
        yield sentence[start:stop]
        start = stop
    yield sentence[start:]


def read_spool(path: Path, entries: np.ndarray) -> Iterator[Passage]:
    with path.open("rb", buffering=0) as spool:
        for entry in entries:
            _, offset, size, document = entry.item()
            spool.seek(offset)
            yield Passage(spool.read(size).decode(), document, offset, offset + size)


def partition(entries: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut the index into equal parts of about `size` bytes of text, or less."""
    count = -(-int(entries["size"].sum()) // size)
    return np.array_split(entries, max(1, min(count, len(entries) // 2)))

"""Passages of text, kept in a scratch file so that they can be shuffled without the memory."""

from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from codistill.data.prepare.config import LayoutName


class Passage(NamedTuple):
    """A stretch of one document."""

    text: str
    layout: LayoutName
    document: int
    number: int
    """The passage that continues it has the next one."""
    unit: int
    """The first number of what is held out or removed as one: a document, or a book's passage."""
    lot: int = 0
    """A hash that decides whether it is held out. Only the sample has them."""


INDEX = np.dtype([(name, "u8") for name in ("key", "offset", "size", *Passage._fields[1:])])
"""One passage: a seeded hash of its text, where that lies in the spool, and its other fields."""

_LAYOUTS = get_args(LayoutName)


def write_spool(passages: Iterable[Passage], path: Path, seed: int) -> np.ndarray:
    """Store the passages, and return their index, shuffled by key."""
    index, salt = array("Q"), str(seed).encode()
    with path.open("wb") as spool:
        for text, layout, *numbers in passages:
            data = text.encode()
            key = int.from_bytes(blake2b(data, digest_size=8, key=salt).digest(), "little")
            index.extend((key, spool.tell(), len(data), _LAYOUTS.index(layout), *numbers))
            spool.write(data)
    entries = np.frombuffer(index, INDEX)
    return entries[entries["key"].argsort(kind="stable")]


def read_spool(path: Path, entries: np.ndarray) -> Iterator[Passage]:
    with path.open("rb", buffering=0) as spool:
        for entry in entries:
            _, offset, size, layout, *numbers = entry.item()
            spool.seek(offset)
            yield Passage(spool.read(size).decode(), _LAYOUTS[layout], *numbers)


def partition(entries: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut the index into equal parts of about `size` bytes of text, or less."""
    count = -(-int(entries["size"].sum()) // size)
    return np.array_split(entries, max(1, min(count, len(entries) // 2)))

"""Passages of text, kept in a scratch file so that they can be shuffled without the memory."""

from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from codistill.data.prepare.config import LayoutName

INDEX = np.dtype([(name, "u8") for name in ("key", "offset", "size", "document", "layout", "lot")])
"""One passage: a seeded hash of its text, where it lies in the spool, and its `Excerpt`'s rest."""

_LAYOUTS = get_args(LayoutName)


class Excerpt(NamedTuple):
    """A stretch of one document."""

    text: str
    document: int
    layout: LayoutName
    lot: int
    """A hash that decides whether it is held out."""


class Passage(NamedTuple):
    """An excerpt that was read back."""

    text: str
    document: int
    layout: LayoutName
    start: int
    stop: int
    """Where it lies in the spool. The passage that continues it starts here."""


def write_spool(excerpts: Iterable[Excerpt], path: Path, seed: int) -> np.ndarray:
    """Store the excerpts, and return their index, shuffled by key."""
    index, salt = array("Q"), str(seed).encode()
    with path.open("wb") as spool:
        for text, document, layout, lot in excerpts:
            data = text.encode()
            key = int.from_bytes(blake2b(data, digest_size=8, key=salt).digest(), "little")
            index.extend((key, spool.tell(), len(data), document, _LAYOUTS.index(layout), lot))
            spool.write(data)
    entries = np.frombuffer(index, INDEX)
    entries.sort(order=["key", "offset"])
    return entries


def read_spool(path: Path, entries: np.ndarray) -> Iterator[Passage]:
    with path.open("rb", buffering=0) as spool:
        for entry in entries:
            _, offset, size, document, layout, _ = entry.item()
            spool.seek(offset)
            text = spool.read(size).decode()
            yield Passage(text, document, _LAYOUTS[layout], offset, offset + size)


def partition(entries: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut the index into equal parts of about `size` bytes of text, or less."""
    count = -(-int(entries["size"].sum()) // size)
    return np.array_split(entries, max(1, min(count, len(entries) // 2)))

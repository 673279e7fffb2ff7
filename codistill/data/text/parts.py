"""Reading one part of a large file, without the parts before it."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from codistill.storage.files import InputFile, can_seek, open_stored
from codistill.storage.urls import Location

_SEARCH_BYTES = 1 << 20


class Part(NamedTuple):
    """One of a file's parts, which are of about one size and add up to it."""

    number: int = 0
    parts: int = 1

    def of(self, total: int) -> tuple[int, int]:
        return total * self.number // self.parts, total * (self.number + 1) // self.parts


WHOLE = Part()


def can_cut(path: Location, encoding: str | None) -> bool:
    """Going by its name. If a file proves to be something else, its first part is all of it."""
    name = path.name.lower()
    by_line = name.endswith((".txt", ".jsonl", ".ndjson"))
    by_line &= "a\nb".encode(encoding or "utf-8").endswith(b"a\nb")
    return can_seek(path) and (by_line or name.endswith(".parquet"))


@contextmanager
def lines_in(file: InputFile, part: Part, border: bytes = rb"\n") -> Iterator[InputFile | None]:
    """A part of a file of lines. It starts after a match of `border`, or else after any line."""
    if part == WHOLE:
        yield file
        return
    with open_stored(file.path) as stored:
        if stored.read(8) != file.head[:8]:  # It is compressed.
            yield None if part.number else file
            return
        size = stored.seek(0, os.SEEK_END)

        def cut(at: int) -> int:
            if at in (0, size):
                return at
            stored.seek(at)
            if found := re.search(border, stored.read(min(_SEARCH_BYTES, size // part.parts))):
                return at + found.end()
            stored.seek(at)
            while (line := stored.readline(_SEARCH_BYTES)) and not line.endswith(b"\n"):
                pass
            return stored.tell()

        start, stop = map(cut, part.of(size))
        stored.seek(start)
        name = f"{file.path} from byte {start:,}" if start else file.path  # Errors count its lines.
        yield InputFile(name, _Limited(stored, stop - start), file.encoding)


class _Limited(io.RawIOBase):
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)

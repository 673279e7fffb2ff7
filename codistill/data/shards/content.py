"""Telling a shard by its bytes, without reading a terabyte to start a job."""

import os
import zlib
from typing import NamedTuple

from codistill.data.shards.archive import open_member
from codistill.data.shards.streaming import File, uncached

SOURCE_BYTES = 64 << 20
"""The most that is read of one source. Its shards have equal shares of this."""

_FEWEST_BYTES = 8 << 10
_STRETCH_BYTES = 1 << 20


class Content(NamedTuple):
    size: int
    crc32: int
    most: int
    """The checksum covers the whole shard, or this many bytes spread from its start to its end."""

    @classmethod
    def read(cls, path: File, member: str | None, most: int) -> "Content":
        with open_member(path, member) if member else uncached(path).open("rb") as file:
            size, checksum = file.seek(0, os.SEEK_END), 0
            count = max(2, most // _STRETCH_BYTES)
            length = most // count
            spread = (number * (size - length) // (count - 1) for number in range(count))
            for start in spread if size > most else range(0, size, length):
                file.seek(start)
                checksum = zlib.crc32(file.read(length) or b"", checksum)
        return cls(size, checksum, most)


def share_of_bytes(shards: int) -> int:
    return max(SOURCE_BYTES // shards, _FEWEST_BYTES)

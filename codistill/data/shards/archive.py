"""Random access to the members of a zip, which h5py needs."""

import io
import os
import shutil
import struct
import tempfile
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from codistill.data.shards.streaming import File, version_of


def open_member(path: File, member: str) -> IO[bytes] | io.RawIOBase:
    """A seekable file with a descriptor of its own, so that no two readers share a position."""
    archive = open_zip(path)
    info = archive.getinfo(member)
    if info.compress_type == zipfile.ZIP_STORED:
        return _Window(path, info)
    # Each backward seek in a compressed member would inflate it again from its start.
    unpacked = tempfile.TemporaryFile()  # noqa: SIM115
    with archive.open(info) as packed:
        shutil.copyfileobj(packed, unpacked, 1 << 20)
    return unpacked


def open_zip(path: File) -> zipfile.ZipFile:
    return _opened(path, os.getpid(), version_of(path))


@lru_cache(maxsize=1)
def _opened(path: File, process: int, version: str) -> zipfile.ZipFile:
    """Its list of members may be thousands long, so each process reads that once."""
    return zipfile.ZipFile(path if isinstance(path, Path) else path.open("rb"))


class _Window(io.RawIOBase):
    """A stored member, read in place."""

    def __init__(self, path: File, info: zipfile.ZipInfo) -> None:
        self._file = path.open("rb")
        self._file.seek(info.header_offset + 26)  # The local header ends with two lengths.
        name, extra = struct.unpack("<HH", self._file.read(4))
        self._start = self._file.seek(name + extra, io.SEEK_CUR)
        self._size = info.file_size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self.tell(), self._size)[whence]
        return self._file.seek(self._start + origin + offset) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._size - self.tell())])

    def close(self) -> None:
        self._file.close()
        super().close()

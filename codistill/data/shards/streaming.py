"""Shards in a store, read by ranges through a local cache of bounded size.

Every process of a machine shares the cache. It holds chunks of files, each in a file of its own,
and drops the least recently used.
"""

import errno
import hashlib
import io
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from codistill.data.config import SHARD_CACHE_GB, SHARD_CACHE_VARIABLE
from codistill.errors import InputError, logger
from codistill.options.fields import number
from codistill.storage.cache import cache_folder
from codistill.storage.local import atomic, in_turn, remove_scratch
from codistill.storage.store import RemoteFile
from codistill.storage.urls import URL, is_url

CHUNK_BYTES = 1 << 20
_PAGE_BYTES = 1 << 16
_REQUESTS_AT_ONCE = 10
_RETRY_SECONDS = 2
_PATIENCE_SECONDS = {errno.EIO: 3600, errno.EACCES: 30}
"""For a store that is down, and for credentials that may be in the middle of their renewal."""

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class RemoteShard(RemoteFile):
    """It stands in for a `Path`, as far as the readers of shards need one."""

    cached: bool = True
    """Otherwise it is read in small pieces, of which nothing is kept on the disk."""

    def __str__(self) -> str:
        return str(self.url)

    @property
    def name(self) -> str:
        return self.url.name

    @property
    def parent(self) -> URL:
        return self.url.parent

    def open(self, mode: str) -> Any:
        return _Stream(self)


File = Path | RemoteShard


def version_of(file: File) -> str:
    """A text that changes whenever the file does."""
    if isinstance(file, RemoteShard):
        return file.version
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def changed_error(shard: object) -> InputError:
    return InputError(
        f"{shard} has changed since the job began; put it back, and run the same command again"
    )


def uncached(file: File) -> File:
    return replace(file, cached=False) if isinstance(file, RemoteShard) else file


class Range(NamedTuple):
    file: RemoteShard
    start: int
    stop: int

    def chunks(self, size: int) -> list["Range"]:
        """The whole chunks of this size that it touches."""
        starts = range(self.start - self.start % size, self.stop, size)
        return [Range(self.file, n, min(n + size, self.file.size)) for n in starts]

    def within(self, chunk: "Range") -> slice:
        return slice(max(0, self.start - chunk.start), min(self.stop, chunk.stop) - chunk.start)


def read_ranges(ranges: Sequence[Range]) -> list[bytes]:
    """Whatever the cache lacks is requested at once. An outage is waited out."""
    exact = [each for each in ranges if not each.file.cached]
    results = dict(zip(exact, _in_parallel(_request, exact), strict=True))
    chunks, pieces = ChunkCache(), {}
    missing: dict[Range, list[Range]] = defaultdict(list)
    for each in (each for each in ranges if each.file.cached):
        for chunk in each.chunks(CHUNK_BYTES):
            if piece := chunks.read(chunk, each.within(chunk)):
                pieces[each, chunk] = piece
            else:
                missing[chunk].append(each)

    def load(chunk: Range) -> None:
        data = chunks.load(chunk)
        pieces.update({(each, chunk): data[each.within(chunk)] for each in missing[chunk]})

    _in_parallel(load, list(missing))
    return [
        results.get(each) or b"".join(pieces[each, chunk] for chunk in each.chunks(CHUNK_BYTES))
        for each in ranges
    ]


def cache_limit() -> int:
    try:
        return int(1e9 * number(os.environ.get(SHARD_CACHE_VARIABLE) or str(SHARD_CACHE_GB)))
    except InputError as error:
        raise InputError(f"{SHARD_CACHE_VARIABLE} {error}") from None


class ChunkCache:
    def __init__(self) -> None:
        self.folder = cache_folder() / "shards.v1"

    def read(self, chunk: Range, part: slice) -> bytes | None:
        with suppress(OSError), self._path(chunk).open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size == chunk.stop - chunk.start:
                os.utime(file.fileno())
                return os.pread(file.fileno(), part.stop - part.start, part.start)
        return None

    def load(self, chunk: Range) -> bytes:
        """Download and keep a chunk. Of the ranks that want it at one time, only one asks."""
        path = self._path(chunk)
        with in_turn(self.folder / "locks" / path.name[:2]):
            if data := self.read(chunk, slice(0, chunk.stop - chunk.start)):
                return data
            self._keep(path, data := _request(chunk))
        return data

    def _keep(self, path: Path, data: bytes) -> None:
        """A tally saves listing the chunks each time. A crash can only leave it too high."""
        tally, limit = self.folder / "bytes", cache_limit()
        if len(data) > limit:
            return
        with in_turn(self.folder / "locks" / "tally"):
            path.parent.mkdir(exist_ok=True)
            used = limit
            with suppress(FileNotFoundError, ValueError):
                used = int(tally.read_bytes())
            if used + len(data) > limit:
                used = self._shrink_to(min(limit - len(data), limit * 9 // 10))
            tally.write_text(str(used + len(data)))
            with atomic(path) as scratch:
                scratch.write_bytes(data)

    def _shrink_to(self, size: int) -> int:
        chunks = [(entry.stat(), entry.path) for entry in os.scandir(self.folder / "chunks")]
        used = sum(status.st_size for status, _ in chunks)
        for status, path in sorted(chunks, key=lambda chunk: chunk[0].st_mtime_ns):
            if used <= size:
                break
            remove_scratch(Path(path))
            used -= status.st_size
        return used

    def _path(self, chunk: Range) -> Path:
        key = f"{chunk.file} {chunk.file.version} {chunk.start} {chunk.stop}"
        return self.folder / "chunks" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _request(wanted: Range) -> bytes:
    if (data := wanted.file.read(wanted.start, wanted.stop)) is None:
        raise changed_error(wanted.file)
    return data


def _in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    start, warned = time.monotonic(), False
    while True:
        try:
            return list(_threads(os.getpid()).map(work, items))
        except OSError as error:
            if not is_url(error.filename):
                raise InputError(
                    f"cannot write in {cache_folder()}: {error.strerror}; choose another "
                    "--cache_dir, or lower --shard_cache_gb"
                ) from error
            fault = f"cannot read {error.filename}: {error.strerror}"
            if time.monotonic() - start >= _PATIENCE_SECONDS.get(error.errno or 0, 0):
                raise InputError(fault) from error
            if not warned:
                logger.warning(f"{fault}; trying again")
            warned = True
            time.sleep(_RETRY_SECONDS)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, "shards")


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteShard) -> None:
        self._file, self._position = file, 0
        self._pages: dict[Range, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._file.size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if (stop := min(self._position + len(view), self._file.size)) <= self._position:
            return 0
        wanted = Range(self._file, self._position, stop)
        data = read_ranges([wanted])[0] if self._file.cached else self._from_pages(wanted)
        view[: len(data)], self._position = data, stop
        return len(data)

    def _from_pages(self, wanted: Range) -> bytes:
        """HDF5 reads its indexes a few bytes at a time, and each would be a request."""
        pages = wanted.chunks(_PAGE_BYTES)
        missing = [page for page in pages if page not in self._pages]
        self._pages.update(zip(missing, read_ranges(missing), strict=True))
        return b"".join(self._pages[page][wanted.within(page)] for page in pages)

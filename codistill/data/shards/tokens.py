"""Token shards: a header, and then documents end to end, each between [CLS] and [SEP]."""

import dataclasses
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from codistill.data.shards.streaming import (
    File,
    Range,
    RemoteShard,
    changed_error,
    read_ranges,
    uncached,
    version_of,
)
from codistill.errors import InputError

FORMAT_VERSION = 1
SUFFIX = ".tok"
_MAGIC = b"codistill tokens "
_HEADER_BYTES = 512
_MOST_OPEN_FILES = 64
_CHECKED_BYTES = 1 << 23


@dataclass(frozen=True, kw_only=True)
class Header:
    tokenizer: str
    """Its fingerprint."""
    dtype: str
    cls_id: int
    sep_id: int
    max_seq_length: int
    masked_lm_prob: float
    whole_word_masking: bool
    """These three are only what a run does unless it is told otherwise."""
    documents: int = 0
    tokens: int = 0
    crc32: int = 0

    @classmethod
    def read(cls, path: File) -> Self:
        try:
            with uncached(path).open("rb") as file:
                start, size = file.read(_HEADER_BYTES), file.seek(0, os.SEEK_END)
            values = json.loads(start.removeprefix(_MAGIC))
            newer = values.pop("format") > FORMAT_VERSION
            header = None if newer else cls(**values)
            expected = header and _HEADER_BYTES + header.tokens * np.dtype(header.dtype).itemsize
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged or is not a token shard; replace or remove it"
            ) from error
        if header is None:
            raise InputError(f"{path}: a newer codistill wrote it; upgrade to read it")
        if size != expected:
            raise InputError(f"{path} has {size:,} bytes, not {expected:,}; replace or remove it")
        return header

    def describes(self, path: File) -> bool:
        """Whether the file has this header, and tokens that pass its checksum."""
        if Header.read(path) != self:
            return False
        with path.open("rb") as file:
            file.seek(_HEADER_BYTES)
            checksum = 0
            while data := file.read(_CHECKED_BYTES):
                checksum = zlib.crc32(data, checksum)
        return checksum == self.crc32


def write_shard(path: Path, header: Header, parts: Iterable[np.ndarray]) -> Header:
    """Write the `parts` of the stream, and return the header with their counts filled in."""
    documents = tokens = checksum = 0
    with path.open("wb") as file:
        file.seek(_HEADER_BYTES)
        for part in parts:
            file.write(data := part.astype(header.dtype).tobytes())
            documents += int(np.count_nonzero((part == header.cls_id) | (part == header.sep_id)))
            tokens, checksum = tokens + len(part), zlib.crc32(data, checksum)
        header = dataclasses.replace(
            header, documents=documents // 2, tokens=tokens, crc32=checksum
        )
        text = json.dumps({"format": FORMAT_VERSION} | vars(header)).encode()
        file.seek(0)
        file.write((_MAGIC + text).ljust(_HEADER_BYTES - 1) + b"\n")
    return header


class TokenStream:
    """Token shards laid end to end, with the last leading round to the first."""

    def __init__(self, paths: Sequence[File], headers: Sequence[Header]) -> None:
        self.paths, self.headers = paths, headers
        self._starts = np.cumsum([0, *(header.tokens for header in headers)])
        self.size = int(self._starts[-1])
        self._dtypes = [np.dtype(header.dtype) for header in headers]
        self._open: dict[int, int] = {}
        self.remote = isinstance(paths[0], RemoteShard)
        self._versions = list(map(_version, paths))

    def read(self, starts: np.ndarray, width: int) -> np.ndarray:
        """`[len(starts), width]` tokens."""
        shards = np.searchsorted(self._starts, starts, side="right") - 1
        offsets, spans = starts - self._starts[shards], []
        for shard, offset in zip(shards.tolist(), offsets.tolist(), strict=True):
            left = width
            while left:
                count = min(left, self.headers[shard].tokens - offset)
                size = self._dtypes[shard].itemsize
                spans.append((shard, _HEADER_BYTES + offset * size, count * size))
                left, shard, offset = left - count, (shard + 1) % len(self.paths), 0
        read = zip(spans, self._read(spans), strict=True)
        parts = [np.frombuffer(data, self._dtypes[shard]) for (shard, *_), data in read]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe").reshape(-1, width)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _read(self, spans: list[tuple[int, int, int]]) -> list[bytes]:
        """Each span is a shard, a place in its file, and a number of bytes."""
        paths: Any = self.paths
        if self.remote:
            return read_ranges([Range(paths[n], place, place + size) for n, place, size in spans])
        # A mapped file that someone cut short would kill the process. A read only comes up short.
        parts = [os.pread(self._descriptor(shard), size, place) for shard, place, size in spans]
        if all(self._is_untouched(shard) for shard in {shard for shard, *_ in spans}):
            for (shard, _, size), part in zip(spans, parts, strict=True):
                if len(part) < size:  # A network file system may report the change only later.
                    raise changed_error(self.paths[shard])
            return parts
        return self._read(spans)

    def _descriptor(self, shard: int) -> int:
        if shard not in self._open:
            if len(self._open) == _MOST_OPEN_FILES:
                self.close()
            self._is_untouched(shard)  # The file may be gone.
            self._open[shard] = os.open(str(self.paths[shard]), os.O_RDONLY)
        return self._open[shard]

    def _is_untouched(self, shard: int) -> bool:
        """If not, it must still hold the same tokens, as after `touch` or `chmod`."""
        path = self.paths[shard]
        if (version := _version(path)) == self._versions[shard]:
            return True
        try:
            intact = self.headers[shard].describes(path)
        except InputError as error:
            raise changed_error(path) from error
        if not intact:
            raise changed_error(path)
        self.close()
        self._versions[shard] = version
        return False


def _version(path: File) -> str:
    try:
        return version_of(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error

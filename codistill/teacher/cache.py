"""A teacher's outputs on disk, in a file for each block of rows."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from codistill.data.config import DataConfig
from codistill.data.loader import Request, Samples
from codistill.data.rows import Rows, concatenate
from codistill.data.shards.hdf5 import BLOCK_ROWS, Limits
from codistill.data.shards.reader import Shard, Summary
from codistill.errors import InputError
from codistill.losses import Divergence
from codistill.storage.files import read_json
from codistill.storage.local import atomic, safetensors_path, write_json
from codistill.teacher.output import StoredOutput

FORMAT_VERSION = 1
MANIFEST = "cache.json"
_DECODER = "decoder.safetensors"
_REMEDY = "run `codistill cache-teacher` again"


@dataclass(frozen=True)
class Cache:
    folder: Path
    origin: str
    fingerprint: str
    config: dict[str, Any]
    heads: list[str]
    shards: list[list[int]]
    """Each one's `Summary`."""
    precision: str
    """At which the teacher ran."""
    stored_as: str
    top_k: int | None
    """None for hidden states."""
    temperature: float | None

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} is not a teacher's cache: it has no {MANIFEST}")
        values = read_json(folder / MANIFEST)
        try:
            if values.pop("format") > FORMAT_VERSION:
                raise InputError(f"a newer codistill wrote {folder}; upgrade to read it")
            return cls(folder, **values)
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / MANIFEST} is damaged; use a new folder") from error

    def write_manifest(self) -> None:
        values = {k: v for k, v in dataclasses.asdict(self).items() if k != "folder"}
        write_json(self.folder / MANIFEST, {"format": FORMAT_VERSION} | values)

    def blocks(self) -> Iterator[tuple[int, int]]:
        for shard, (rows, *_) in enumerate(self.shards):
            yield from ((shard, block) for block in range(-(-rows // BLOCK_ROWS)))

    def check_covers(self, summaries: Sequence[Summary], source: str) -> None:
        if self.shards != [list(summary) for summary in summaries]:
            raise InputError(
                f"{self.folder} was made from other shards than those in {source}; "
                f"{_REMEDY} with a new --output_dir"
            )
        wanted = {_name(*block) for block in self.blocks()}
        if missing := wanted - {path.name for path in self.folder.iterdir()}:
            raise InputError(
                f"{self.folder} lacks {len(missing)} of its {len(wanted)} blocks; "
                f"{_REMEDY} to finish it"
            )

    def check_gives(self, divergence: Divergence, hidden_weight: float, data: DataConfig) -> None:
        if data.dynamic_masking:
            raise InputError(
                f"{self.folder} was made for the shards' stored masks, which --dynamic_masking "
                "replaces; pass --no_dynamic_masking, or run the teacher in place of its cache"
            )
        temperature = divergence.temperature
        for asked, what in (
            (hidden_weight, "--hidden_weight"),
            (divergence.reverse, "reverse_kl as the --teacher_loss"),
            (temperature != self.temperature, f"a --teacher_temperature of {temperature:g}"),
        ):
            if self.top_k and asked:
                raise InputError(
                    f"{self.folder} holds the top {self.top_k} tokens at temperature "
                    f"{self.temperature:g}, which cannot give {what}; cache hidden states instead"
                )

    def read(self, shard: int, block: int, rows: Rows) -> StoredOutput:
        arrays = self._read(_name(shard, block), _identify(rows))
        return StoredOutput((rows.labels >= 0).sum(1), arrays)

    def write(self, shard: int, block: int, rows: Rows, stored: StoredOutput) -> None:
        self._write(_name(shard, block), _identify(rows), stored.arrays)

    def read_decoder(self) -> dict[str, np.ndarray]:
        return self._read(_DECODER, "")

    def write_decoder(self, arrays: dict[str, np.ndarray]) -> None:
        self._write(_DECODER, "", arrays)

    def _read(self, name: str, rows: str) -> dict[str, np.ndarray]:
        path = self.folder / name
        try:
            with safetensors_path(path) as name, safe_open(name, "np") as file:
                about = file.metadata() or {}
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except InputError as error:
            raise InputError(f"{error}; {_REMEDY}") from error
        for key, expected, fault in (
            ("crc32", _checksum(arrays), "fails its checksum"),
            ("teacher", self.fingerprint, "was made by another teacher"),
            ("rows", rows, "was made from other rows or masks than the shard now holds"),
        ):
            if about.get(key) != expected:
                raise InputError(f"{path} {fault}; {_REMEDY}")
        return arrays

    def _write(self, name: str, rows: str, arrays: dict[str, np.ndarray]) -> None:
        about = {"crc32": _checksum(arrays), "teacher": self.fingerprint, "rows": rows}
        try:
            with atomic(self.folder / name) as scratch:
                save_file(arrays, scratch, about)
        except OSError as error:
            raise InputError(
                f"cannot write {self.folder / name}: {error.strerror}. Earlier blocks are whole; "
                f"make room, then {_REMEDY}"
            ) from error


class CachedSamples(Samples):
    """Rows, each time with the teacher's outputs for them."""

    def __init__(self, shards: Sequence[Shard], limits: Limits, cache: Cache) -> None:
        super().__init__(shards, [Summary(*each) for each in cache.shards], limits)
        self.cache = cache
        self._block: tuple[tuple[int, int], StoredOutput] | None = None

    def load(self, request: Request) -> tuple[Rows, StoredOutput]:
        parts = []
        for shard, block, index, _ in self.locate(request):
            rows = self.reader.block(shard, block)
            if self._block is None or self._block[0] != (shard, block):
                self._block = (shard, block), self.cache.read(shard, block, rows)
            parts.append((rows.take(index), self._block[1].take(index)))
        rows, stored = concatenate([r for r, _ in parts]), StoredOutput.join([s for _, s in parts])
        dealt = request.deal(rows.lengths)
        return rows.take(dealt), stored.take(dealt)


def cached_fingerprint(folder: Path | None) -> str | None:
    """That of the teacher with which a cache was begun, if there is one in `folder`."""
    return Cache.open(folder).fingerprint if folder and (folder / MANIFEST).exists() else None


def _name(shard: int, block: int) -> str:
    return f"{shard:05d}-{block:05d}.safetensors"


def _identify(rows: Rows) -> str:
    return _checksum(rows._asdict())


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).reshape(-1).data, checksum)
    return str(checksum)

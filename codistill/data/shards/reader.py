"""Finding shards in a folder, glob or zip, and reading them."""

import os
import re
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import h5py
import numpy as np

from codistill.data.config import DataConfig
from codistill.data.rows import Rows, spans
from codistill.data.shards.archive import open_member, open_zip
from codistill.data.shards.content import Content
from codistill.data.shards.hdf5 import (
    BLOCK_ROWS,
    Block,
    Datasets,
    Limits,
    check_layout,
    kind_of,
    open_datasets,
    read_block,
)
from codistill.data.shards.sources import source_files, tokenizer_folders
from codistill.data.shards.streaming import File, RemoteShard, changed_error, version_of
from codistill.data.shards.tokens import SUFFIX
from codistill.data.text.foreign import REMEDY, format_named, format_starting
from codistill.data.tokenizer.finding import find_vocabulary, open_vocabulary
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.storage.copies import named_as

_SPLIT = re.compile(r"training|(?<![a-z])test")
_PART = re.compile(r"(?<![a-z])part(?![a-z])")
_SHARD_SUFFIXES = (".hdf5", ".h5", ".hdf", SUFFIX)
_COMPANION_SUFFIXES = (
    ".txt",
    ".json",
    ".jsonl",
    ".md",
    ".log",
    ".md5",
    ".sha256",
    ".toml",
    ".safetensors",
)
_DAMAGE = (
    OSError,
    EOFError,
    LookupError,
    RuntimeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


class Shard(NamedTuple):
    path: File
    member: str | None = None
    """Its name inside `path`, if that is a zip."""

    @property
    def holds_tokens(self) -> bool:
        """Whether it is a token shard, and not HDF5."""
        return (self.member or self.path.name).endswith(SUFFIX)

    def content(self, most: int) -> Content:
        with _explained(self):
            return Content.read(self.path, self.member, most)

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)


class Summary(NamedTuple):
    rows: int
    length: int
    """Of the first block's rows, with their padding."""
    checksum: int
    """Of the first block, to tell one set of shards from another."""


class Splits(NamedTuple):
    training: list[Shard]
    test: list[Shard]

    @property
    def for_evaluation(self) -> list[Shard]:
        """The held-out shards, or else whatever the user has named."""
        return self.test or self.training


def find_shards(source: str) -> Splits:
    """Sort the shards that `source` names by the last `training` or `test` in their paths.

    HDF5 files with neither word, and MLPerf's parts, are the training shards if nothing else is.
    """
    found: dict[str | None, list[Shard]] = {"training": [], "test": [], None: []}
    other = None
    for shard, name in _candidates(source):
        other = other or format_named(name)
        hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
        words = _SPLIT.findall(str(name))
        suffix = name.suffix.lower()
        likely = words or suffix in _SHARD_SUFFIXES or _PART.search(name.name)
        if likely and not hidden and suffix not in _COMPANION_SUFFIXES and not format_named(name):
            found[words[-1] if words else None].append(shard)
    if other and not any(found.values()):
        raise InputError(f"{source} holds {other} data; {REMEDY}")
    if not any(found.values()):
        raise InputError(f"no shards in {source}; `codistill prepare` makes them from text")
    splits = Splits(found["training"] or found[None], found["test"])
    check_one_kind(splits.training + splits.test)
    return splits


def check_one_kind(shards: Sequence[Shard]) -> None:
    kinds = {shard.holds_tokens: shard for shard in shards}
    if len(kinds) > 1:
        raise InputError(
            f"{kinds[True]} holds tokens and {kinds[False]} holds sentence pairs, which cannot be "
            "used together; prepare all the text with one --shard_format"
        )
    if True in kinds and kinds[True].member:
        raise InputError(f"token shards are not read in a zip; unzip {kinds[True].path}")


def _candidates(source: str) -> Iterator[tuple[Shard, PurePosixPath]]:
    """Each file, with the part of its path that lies inside the source."""
    for file, name, named in source_files(source):
        if named and name.suffix.lower() == ".zip":
            with _explained(file):
                members = sorted(m for m in open_zip(file).namelist() if not m.endswith("/"))
            yield from ((Shard(file, member), PurePosixPath(member)) for member in members)
        else:
            yield Shard(file), name


def shards_vocabulary(source: str) -> Vocabulary | None:
    """The tokenizer nearest above each shard, within `source`. They must all be the same."""
    splits = find_shards(source)
    shards = splits.training + splits.test
    found = {}
    for place, folder in tokenizer_folders(source, [shard.path for shard in shards]).items():
        with named_as(place, folder):
            found[place] = find_vocabulary(folder)
    _check_alike({str(path): each and each.fingerprint for path, each in found.items()})
    for path in {shard.path for shard in splits.training if shard.member}:
        with _explained(path):
            every = open_zip(path).infolist()
        members = [member for member in every if f"/{member.filename}".endswith("/vocab.txt")]
        _check_alike({f"{path}:{member.filename}": member.CRC for member in members})
    return next(iter(found.values()), None)


def training_vocabulary(config: DataConfig) -> Vocabulary | None:
    if given := config.tokenizer or config.vocab_file:
        return open_vocabulary(given)
    return sources_vocabulary(config.sources)


def sources_vocabulary(sources: Sequence[str]) -> Vocabulary | None:
    found = {source: each for source in sources if (each := shards_vocabulary(source))}
    _check_alike({source: each.fingerprint for source, each in found.items()})
    return next(iter(found.values()), None)


def _check_alike(vocabularies: Mapping[str, object]) -> None:
    for (first, ours), (second, theirs) in pairwise(vocabularies.items()):
        if ours != theirs:
            raise InputError(
                f"the vocabularies of {first} and {second} differ, so their shards cannot be used "
                "together; prepare all the text with one --tokenizer"
            )


@contextmanager
def _explained(what: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if str(what) in str(error) else f"{what}: {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read {what}: {error.strerror}") from error
    except _DAMAGE as error:
        raise InputError(
            f"{what} is damaged or is not an HDF5 shard ({error}); replace or remove it"
        ) from error


class _OpenShard(NamedTuple):
    number: int
    file: h5py.File
    datasets: Datasets


class Reader:
    """Reads blocks, keeping one shard open and one block in memory.

    With `expected`, a shard that no longer has its summary is refused, as is one that no longer
    has what `watch` was given.
    """

    def __init__(
        self, shards: Sequence[Shard], limits: Limits, expected: Sequence[Summary] = ()
    ) -> None:
        self.shards, self.limits, self.expected = shards, limits, expected
        self._versions: dict[int, str] = {}
        self._contents: Sequence[Content] = ()
        self._at_first: list[os.stat_result] = []
        self._open = ExitStack()
        self._shard: _OpenShard | None = None
        self._block: tuple[tuple[int, int], Block] | None = None

    def watch(self, contents: Sequence[Content]) -> None:
        """Call this as the job starts. A store's files are checked whenever they are fetched."""
        if isinstance(self.shards[0].path, Path):
            stat = cache(os.stat)  # All of a zip's members share one.
            self._contents = contents
            self._at_first = [stat(str(shard.path)) for shard in self.shards]

    def block(self, shard: int, block: int) -> Rows:
        """A row for each sequence, of which a packed shard has more than it has rows."""
        return self._read(shard, block).rows

    def sequences(self, shard: int, block: int, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these of a block's stored rows: their sequences, and how many each has."""
        counts = self._read(shard, block).counts
        if counts is None:
            return index, np.ones_like(index)
        return spans(counts, index), counts[index]

    def summary(self, shard: int) -> Summary:
        """Check a shard's layout and its first block."""
        with _explained(self.shards[shard]):
            rows = check_layout(file := self._opened(shard).file)
            self.limits.check_tokenizer(file.attrs.get("tokenizer"))
            if not rows:
                return Summary(0, [*file["input_ids"].shape, 0][1], 0)
        ids = self.block(shard, 0).input_ids
        return Summary(rows, ids.shape[1], zlib.crc32(ids.tobytes()))

    def kind(self, shard: int) -> str:
        return kind_of(self._opened(shard).datasets)

    def in_order(self) -> Iterator[Rows]:
        for shard in range(len(self.shards)):
            for block in range(-(-self.summary(shard).rows // BLOCK_ROWS)):
                yield self.block(shard, block)

    def close(self) -> None:
        self._open.close()
        self._shard = None

    def _read(self, shard: int, block: int) -> Block:
        if self.expected and not self._holds(shard, block):
            self._check_unchanged(shard)
        if self._block is None or not self._holds(shard, block):
            with _explained(self.shards[shard]):
                datasets = self._opened(shard).datasets
                self._block = (shard, block), read_block(datasets, block, self.limits)
        return self._block[1]

    def _holds(self, shard: int, block: int) -> bool:
        return self._block is not None and self._block[0] == (shard, block)

    def _check_unchanged(self, shard: int) -> None:
        with _explained(self.shards[shard]):
            version = version_of(self.shards[shard].path)
        if self._versions.get(shard) != version:
            self.close()
            self._versions[shard], self._block = version, None
            if self.summary(shard) != self.expected[shard] or not self._same_content(shard):
                raise changed_error(self.shards[shard])

    def _same_content(self, shard: int) -> bool:
        if not self._contents:
            return True
        found, expected = self.shards[shard], self._contents[shard]
        before, now = self._at_first[shard], os.stat(str(found.path))
        written = now.st_mtime_ns != before.st_mtime_ns
        if not written and now.st_ctime_ns == before.st_ctime_ns:
            return True
        if written and expected.size > expected.most:
            return False  # The change could lie outside the part that its checksum covers.
        return found.content(expected.most) == expected

    def _opened(self, index: int) -> _OpenShard:
        if self._shard is None or self._shard.number != index:
            self.close()
            path, member = self.shards[index]
            source: Any = self._open.enter_context(open_member(path, member)) if member else path
            if isinstance(source, RemoteShard):
                source = source.open("rb")
            with source.open("rb") if isinstance(source, Path) else nullcontext(source) as start:
                start.seek(0)
                if other := format_starting(start.read(32)):
                    raise InputError(f"it is {other} data; {REMEDY}")
            # Other tools' chunks may span several blocks, so the cache must hold a band of them.
            file = h5py.File(source, "r", locking=False, rdcc_nbytes=1 << 24)
            # Left to HDF5's own exit handler, a Python file would be closed after Python has gone.
            self._open.callback(weakref.finalize(self, file.close))
            self._shard = _OpenShard(index, file, open_datasets(file))
        return self._shard

"""Dividing the text's files into chunks, by their names and sizes alone."""

import hashlib
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from codistill.data.prepare.config import PrepareConfig
from codistill.data.shards.sources import stored_files
from codistill.data.shards.streaming import RemoteShard
from codistill.data.text.documents import find_stored_texts, find_text_files
from codistill.data.text.parts import Part, can_cut
from codistill.storage.cache import cache_folder
from codistill.storage.copies import named_as
from codistill.storage.files import content_suffix
from codistill.storage.store import RemoteFile
from codistill.storage.urls import URL, Location

SMALLEST_CHUNK, LARGEST_CHUNK = 1 << 20, 1 << 28


class TextFile(NamedTuple):
    place: Location
    stored_bytes: int
    version: str
    """It changes whenever the contents do."""

    @property
    def size(self) -> int:
        """A guess at its bytes of text."""
        suffix = content_suffix(self.place)
        if not self.place.name.lower().endswith(suffix):  # It is compressed.
            return 3 * self.stored_bytes
        return self.stored_bytes * (2 if suffix == ".parquet" else 1)


class Chunk(NamedTuple):
    """Some small files, or a part of a large one."""

    parts: list[tuple[Location, Part]]
    size: int


@contextmanager
def text_files(config: PrepareConfig, found: Sequence[Path] | None) -> Iterator[list[TextFile]]:
    """The files of `config.text`, unless the caller has `found` them already."""
    places: dict[Location, TextFile] = {}
    output = config.output_dir if isinstance(config.output_dir, Path) else cache_folder()
    if found is None:
        local = [each for each in config.text if isinstance(each, Path)]
        found = find_text_files(local, output, config.encoding)
    with ExitStack() as stack:
        for path in found:
            if path.is_file():
                stat = path.stat()
                places[path] = TextFile(path, stat.st_size, str(stat.st_mtime_ns))
            else:
                places[path] = stack.enter_context(_copy_of_pipe(path))
        for url in (each for each in config.text if isinstance(each, URL)):
            places |= {file.place: file for file in _stored(url, config)}
        yield list(places.values())


def _stored(url: URL, config: PrepareConfig) -> Iterator[TextFile]:
    files: dict[URL, RemoteFile] = {}
    listed = []
    for file, name, named in stored_files(url):
        assert isinstance(file, RemoteShard)
        if not file.url.text.startswith(f"{config.output_dir}/"):
            files[file.url] = file
            listed.append((file.url, name, named))
    for place in find_stored_texts(url, listed, config.encoding):
        yield TextFile(place, files[place].size or 0, files[place].version)


@contextmanager
def _copy_of_pipe(pipe: Path) -> Iterator[TextFile]:
    """The start of the text is read twice, which a pipe does not allow."""
    with TemporaryDirectory() as folder, named_as(pipe, copy := Path(folder, pipe.name)):
        with pipe.open("rb") as source, copy.open("w+b") as target:
            shutil.copyfileobj(source, target)
            target.seek(0)
            digest = hashlib.file_digest(target, "sha256").hexdigest()
        yield TextFile(copy, copy.stat().st_size, digest)


def make_chunks(files: Sequence[TextFile], encoding: str | None) -> list[Chunk]:
    """Their size and their number both grow with the text: 5 GB makes 140, and 1 TB 3,700."""
    wanted = math.isqrt(sum(file.size for file in files) * SMALLEST_CHUNK // 4)
    wanted = min(max(wanted, SMALLEST_CHUNK), LARGEST_CHUNK)
    chunks: list[Chunk] = []
    parts, size = [], 0
    for file in files:
        count = max(1, file.size // wanted) if can_cut(file.place, encoding) else 1
        for number in range(count):
            parts.append((file.place, Part(number, count)))
            if (size := size + file.size // count) >= wanted:
                chunks.append(Chunk(parts, size))
                parts, size = [], 0
    return [*chunks, Chunk(parts, max(1, size))] if parts else chunks

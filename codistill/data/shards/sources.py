"""The files that a source of shards names: a folder, a file or a glob, here or in a store."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from codistill.data.shards.streaming import File, RemoteShard
from codistill.data.tokenizer.finding import has_vocabulary
from codistill.errors import InputError
from codistill.storage.copies import local_copy
from codistill.storage.hub import TOKENIZER_FILES
from codistill.storage.outputs import check_whole, whole_listing
from codistill.storage.urls import URL, Location, location

_WILDCARD = re.compile(r"[*?[]")


class Found(NamedTuple):
    file: File
    name: PurePosixPath
    """The part of its path that lies inside the source."""
    named: bool
    """Whether the source names the file itself, and not only a folder above it."""


def source_files(source: str) -> list[Found]:
    """A store gives the same order as a disk does."""
    place = location(source)
    found = list(stored_files(place)) if isinstance(place, URL) else _local_files(source)
    if found is None or (isinstance(place, URL) and not found):
        raise InputError(f"{source} does not exist; give a folder, a glob or a zip of shards")
    return found


def _local_files(source: str) -> list[Found] | None:
    paths = [source] if Path(source).exists() else sorted(glob.glob(source, recursive=True))
    found = []
    for path in map(Path, paths):
        check_whole(path if path.is_dir() else path.parent)
        if path.is_dir():
            walk = os.walk(path, onerror=_unlisted)
            names = (
                os.path.relpath(f"{at}/{name}", path) for at, _, files in walk for name in files
            )
            found += [Found(path / name, PurePosixPath(name), False) for name in sorted(names)]
        else:
            found.append(Found(path, PurePosixPath(path.relative_to(_fixed_folder(source))), True))
    return found if paths else None


def _unlisted(error: OSError) -> None:
    if not error.filename.endswith("lost+found"):  # The root of a disk has one, which is closed.
        raise error


def stored_files(url: URL) -> Iterator[Found]:
    from fsspec.utils import glob_translate

    root = _fixed_url(url)
    files = {name: RemoteShard(**vars(file)) for name, file in whole_listing(root).items()}
    if root == url:
        yield from (Found(f, PurePosixPath(name or f.name), not name) for name, f in files.items())
        return
    pattern = re.compile(glob_translate(url.text.removeprefix(f"{root}/")))
    matches = (
        (str(match), name)
        for name in files
        for match in (PurePosixPath(name), *PurePosixPath(name).parents[:-1])
        if pattern.match(str(match))
    )
    for match, name in sorted(matches):
        yield Found(files[name], PurePosixPath(name.removeprefix(f"{match}/")), match == name)


def _fixed_folder(source: str) -> Path:
    """The folder in which a file name or a glob starts."""
    path = Path(source)
    return path.parent if path.exists() else Path(_WILDCARD.split(source)[0] + "_").parent


def _fixed_url(url: URL) -> URL:
    start, *pattern = _WILDCARD.split(url.text)
    return URL(f"{start}_").parent if pattern else url


def source_folder(source: str) -> Location:
    """The folder that holds all of `source`. In a store, that may be a file's own URL."""
    if isinstance(place := location(source), URL):
        return _fixed_url(place)
    return Path(source) if Path(source).is_dir() else _fixed_folder(source)


def tokenizer_folders(source: str, files: Sequence[File]) -> dict[Location, Path]:
    """The nearest one above each of `source`'s files, and where it can be read on this machine."""
    root = source_folder(source)

    @cache
    def nearest(place: Location) -> tuple[Location, Path] | None:
        folder = local_copy(place, ("config.json", *TOKENIZER_FILES), deep=False)
        if has_vocabulary(folder):
            return place, folder
        return nearest(place.parent) if place not in (root, root.parent, place.parent) else None

    found = filter(None, map(nearest, {file.parent for file in files}))
    return dict(sorted(found))

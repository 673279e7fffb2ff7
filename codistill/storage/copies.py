"""Local copies of folders in a store, so that other code needs to know only of paths."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from codistill.storage.local import STAGING, in_turn, numbered, write_json
from codistill.storage.remote import copy, get, list_files, numbered_url, put, remove, whole_listing
from codistill.utils.cache import cache_folder
from codistill.utils.errors import InputError
from codistill.utils.files import read_json
from codistill.utils.urls import URL, Location

LISTING = ".listing.v1.json"
"""In a copy: its URL, and the version of every file there. The files beside it are of those."""
_LOCK = ".download-lock"


def folder_name(url: URL) -> str:
    """One that a person can recognise, and that no other URL has."""
    words = re.sub(r"[^A-Za-z0-9.]+", "-", url.text.partition("://")[2])[-80:].strip("-.")
    return f"{words}-{hashlib.sha256(url.text.encode()).hexdigest()[:12]}"


def working_folder(url: URL) -> Path:
    return cache_folder() / "runs" / folder_name(url)


def download(
    url: URL, patterns: Sequence[str], into: Path | None = None, depth: int | None = None
) -> Path:
    """Bring the copy of `url` up to date in the files that match, and return it.

    `fetch` gets any of the others later. If `url` is a file, the result is that file's path.
    """
    files = whole_listing(url, depth)
    folder = into or cache_folder() / "downloads" / (folder_name(url) + f".{depth}" * bool(depth))
    if single := files.get("") if len(files) == 1 else None:
        url, files = url.parent, {url.name: single}
    versions = {name: file.version for name, file in files.items() if name}
    with in_turn(folder / _LOCK):
        before = read_json(folder / LISTING)["files"] if (folder / LISTING).exists() else {}
        for name in (name for name in before if before[name] != versions.get(name)):
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                (folder / name).parent.rmdir()
        write_json(folder / LISTING, {"url": url, "files": versions})
    fetch(folder, [name for name in versions if any(fnmatchcase(name, p) for p in patterns)])
    return folder / single.url.name if single else folder


def local_copy(place: Location, patterns: Sequence[str], depth: int | None = None) -> Path:
    return place if isinstance(place, Path) else download(place, patterns, depth=depth)


def fetch(folder: Path, names: Iterable[str]) -> None:
    """If `folder` is a copy or lies in one, download those of its files that are not yet here."""
    root = next((each for each in (folder, *folder.parents) if (each / LISTING).exists()), None)
    if root is None:
        return
    with in_turn(root / _LOCK):
        listing = read_json(root / LISTING)
        for path in (folder / name for name in names):
            if (name := path.relative_to(root).as_posix()) in listing[
                "files"
            ] and not path.exists():
                with suppress(FileNotFoundError):  # A running job removes its old snapshots.
                    get(URL(listing["url"]) / name, path)


def holds(folder: Location, name: str) -> bool:
    """Whether a folder that `output_folder` wrote is complete, and has this file."""
    if isinstance(folder, Path):
        return (folder / name).exists()
    return list_files(folder).keys() & {name, STAGING} == {name}


def move_aside(folder: Location) -> Location | None:
    """Give a folder the first free name that ends in a number, if there is such a folder."""
    if isinstance(folder, Path):
        return folder.rename(numbered(folder)) if folder.exists() else None
    if not (files := list_files(folder)):
        return None
    aside = numbered_url(folder)
    for name, file in files.items():
        copy(file.url, aside / name)
    put(b"", folder / STAGING)
    for name in sorted({*files, STAGING}, key=STAGING.__eq__):
        remove(folder / name)
    return aside


@contextmanager
def named_as(place: Location, local: Path) -> Iterator[None]:
    """Make a refusal speak of the place that the user named, and not of its copy."""
    try:
        yield
    except InputError as error:
        error.args = (str(error).replace(str(local), str(place)),)
        raise


@contextmanager
def output_folder(place: Location) -> Iterator[Path]:
    """Yield a folder in which to write. For a URL, its files are uploaded once all are made.

    A store has no rename, so a marker stands in the folder for as long as it is incomplete.
    """
    if isinstance(place, Path):
        yield place
        return
    if (left := list_files(place)) and STAGING not in left:
        raise InputError(f"{place} is not empty; choose another --output_dir")
    put(b"", place / STAGING)  # A lack of permission should show before the work, not after it.
    (cache_folder() / "uploads").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{folder_name(place)}-", dir=cache_folder() / "uploads"))
    try:
        with named_as(place, folder):
            yield folder
    except BaseException:
        shutil.rmtree(folder)
        raise
    made = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    try:
        for name in left.keys() - {STAGING}:
            remove(place / name)
        for name, path in made.items():
            put(path, place / name)
        remove(place / STAGING)
    except OSError as error:
        raise InputError(
            f"cannot upload to {place}: {error.strerror}. The files are kept in {folder}"
        ) from error
    shutil.rmtree(folder)

"""Local copies of folders in a store, so that other code needs to know only of paths."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from codistill.errors import InputError
from codistill.storage.cache import cache_folder, folder_name
from codistill.storage.files import read_json
from codistill.storage.local import in_turn, write_json
from codistill.storage.outputs import whole_listing
from codistill.storage.store import Store
from codistill.storage.urls import URL, Location

LISTING = ".listing.v1.json"
"""In a copy: its URL, and the version of every file there. The files beside it are of those."""
_LOCK = ".download-lock"


def working_folder(url: URL) -> Path:
    return cache_folder() / "runs" / folder_name(url)


def download(
    url: URL, patterns: Sequence[str], into: Path | None = None, deep: bool = True
) -> Path:
    """Bring the copy of `url` up to date in the files that match, and return it.

    `fetch` gets any of the others later. If `url` is a file, the result is that file's path.
    """
    files = whole_listing(url, deep)
    folder = into or cache_folder() / "downloads" / (folder_name(url) + ("" if deep else ".1"))
    if single := files.get("") if len(files) == 1 else None:
        url, files = url.parent, {url.name: single}
    versions = {name: file.version for name, file in files.items() if name}
    with in_turn(folder / _LOCK):
        before = read_json(folder / LISTING)["files"] if (folder / LISTING).exists() else {}
        for name in (name for name in before if before[name] != versions.get(name)):
            Store(folder).remove(name)
            Store(folder).remove_if_empty(str(Path(name).parent))
        write_json(folder / LISTING, {"url": url, "files": versions})
    fetch(folder, [name for name in versions if any(fnmatchcase(name, p) for p in patterns)])
    return folder / single.url.name if single else folder


def local_copy(place: Location, patterns: Sequence[str], deep: bool = True) -> Path:
    return place if isinstance(place, Path) else download(place, patterns, deep=deep)


def fetch(folder: Path, names: Iterable[str]) -> None:
    """If `folder` is a copy or lies in one, download those of its files that are not yet here."""
    root = next((each for each in (folder, *folder.parents) if (each / LISTING).exists()), None)
    if root is None:
        return
    with in_turn(root / _LOCK):
        listing = read_json(root / LISTING)
        for path in (folder / name for name in names):
            version = listing["files"].get(name := path.relative_to(root).as_posix())
            # A version begins with the file's size, which shows a copy that was cut short.
            if version and not (path.exists() and path.stat().st_size >= int(version.split()[0])):
                with suppress(FileNotFoundError):  # A running job removes its old snapshots.
                    Store(URL(listing["url"])).download(name, path)


@contextmanager
def named_as(place: Location, local: Path) -> Iterator[None]:
    """Make a refusal speak of the place that the user named, and not of its copy."""
    try:
        yield
    except InputError as error:
        error.args = (str(error).replace(str(local), str(place)),)
        raise

"""Listing and copying the files under a URL. Any failure is an `OSError` that names the URL."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from codistill.storage.local import STAGING, sync
from codistill.utils.errors import InputError
from codistill.utils.urls import URL, reaching


@dataclass(frozen=True)
class RemoteFile:
    url: URL
    size: int
    version: str
    """It changes whenever the contents do."""

    def is_current(self) -> bool:
        with reaching(self.url) as (system, path):
            return _version(system.info(path)) == self.version


def _version(info: Mapping[str, Any]) -> str:
    tag = next((info[key] for key in ("ETag", "etag", "mtime") if info.get(key)), "")
    return f"{info['size']} {tag}"


def list_files(url: URL, depth: int | None = None) -> dict[str, RemoteFile]:
    """The files under `url`, by their relative names. If it is a file itself, its name is ''."""
    with reaching(url) as (system, path):
        found = system.find(path, maxdepth=depth, detail=True)
        # A listing over HTTP has only names.
        infos = {k: system.info(k) if v.get("size") is None else v for k, v in found.items()}
    names = {key.removeprefix(path).lstrip("/"): infos[key] for key in sorted(infos)}
    return {
        name: RemoteFile(url / name if name else url, info["size"], _version(info))
        for name, info in names.items()
        # Consoles make a folder as an empty file, and a key may spell a way out of a local copy.
        if info["type"] == "file" and not name.endswith("/") and ".." not in name.split("/")
    }


def whole_listing(url: URL, depth: int | None = None) -> dict[str, RemoteFile]:
    """As `list_files`, but it refuses a folder whose upload has not finished."""
    if STAGING in (files := list_files(url, depth)):
        raise InputError(
            f"{url} is only partly uploaded; let the command that writes it finish, or run it again"
        )
    return files


def get(url: URL, path: Path) -> None:
    """`path` appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with reaching(url) as (system, source):
            system.get_file(source, str(scratch))
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def put(content: Path | bytes, url: URL) -> None:
    """The store's client divides a large file into parts, and retries each."""
    with reaching(url) as (system, path):
        make_parent(system, path)
        if isinstance(content, Path):
            system.put_file(str(content), path)
        else:
            system.pipe_file(path, content)


def copy(source: URL, target: URL) -> None:
    """Within one store, which does the work itself."""
    with reaching(target) as (system, path), reaching(source) as (_, origin):
        make_parent(system, path)
        system.cp_file(origin, path)


def remove(url: URL) -> None:
    with suppress(FileNotFoundError), reaching(url) as (system, path):
        system.rm_file(path)


def numbered_url(url: URL) -> URL:
    """The first of `url.1`, `url.2` and so on that holds nothing."""
    return next(each for n in count(1) if not list_files(each := URL(f"{url}.{n}")))


def make_parent(system: Any, path: str) -> None:
    # Object stores, whose clients are asynchronous, have no folders and would make a bucket.
    if not system.async_impl:
        system.makedirs(str(PurePosixPath(path).parent), exist_ok=True)

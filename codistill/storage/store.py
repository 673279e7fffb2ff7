"""The files in a folder or under a URL, with one set of operations for both."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from codistill.storage.clients import on_disk, open_url, request
from codistill.storage.local import atomic, write_bytes
from codistill.storage.urls import URL, Location

_MOST_JSON_BYTES = 1 << 25
_MANY_TRIES = 5


@dataclass(frozen=True)
class RemoteFile:
    url: URL
    size: int
    version: str
    """It changes whenever the contents do."""

    def read(self, start: int, stop: int) -> bytes | None:
        """None if the file is no longer of this version."""
        try:
            data, tag = request(self.url, lambda fs, path: _read_range(fs, path, start, stop))
        except OSError:
            if self._is_current():
                raise
            return None  # It has shrunk, so that the range is outside it.
        current = tag in self.version.split() or self._is_current()
        return data if current and len(data) == stop - start else None

    def _is_current(self) -> bool:
        return Store(self.url).version("") == self.version


class Store:
    """A file appears whole or not at all. Any failure is an `OSError` that names the file."""

    def __init__(self, root: Location) -> None:
        self.root = root

    def __truediv__(self, folder: str) -> "Store":
        return Store(self.root / folder)

    def place(self, name: str) -> Location:
        return self.root / name if name else self.root

    def version(self, name: str) -> str | None:
        """A text that changes whenever the file does, or None if there is no such file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return _version(self._call("info", name))
        return None

    def exists(self, name: str) -> bool:
        return self.version(name) is not None

    def list(self, folder: str = "") -> dict[str, str]:
        """The names in `folder`, each with a text that changes whenever its file does."""
        entries = request(self.place(folder), _entries)
        return {PurePosixPath(entry["name"]).name: repr(entry) for entry in entries}

    def read(self, name: str, limit: int) -> bytes:
        """At most `limit` bytes. They are copied, since a mapped file that shrinks is fatal."""
        if not self._call("size", name):  # S3 refuses any range of an empty file.
            return b""
        return self._call("cat_file", name, start=0, end=limit)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file, and an empty dict if it holds no JSON object."""
        try:
            value = json.loads(self.read(name, _MOST_JSON_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}

    def sha256(self, name: str) -> str:
        def digest(system: Any, path: str) -> str:
            with system.open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        return request(self.place(name), digest)

    def download(self, name: str, target: Path) -> None:
        """s3fs gives up on a large file as soon as one of its parts is cut off."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic(target) as scratch:
            request(self.place(name), lambda fs, path: fs.get_file(path, str(scratch)), _MANY_TRIES)

    def write(self, name: str, content: bytes | Path) -> None:
        """A file must not grow meanwhile, since a large one is announced and then sent in parts."""

        def write(system: Any, path: str) -> None:
            if isinstance(content, Path):
                system.put_file(str(content), path)
            elif on_disk(system):
                write_bytes(Path(path), content)
            else:
                system.pipe_file(path, content)

        self._make(name, write)

    def create(self, name: str, content: bytes) -> bool:
        """Write `name` unless it exists. Of several jobs that try at once, one gets True."""

        def create(system: Any, path: str) -> bool:
            try:
                if on_disk(system):
                    _link(Path(path), content)
                else:
                    system.pipe_file(path, content, mode="create")
            except OSError:  # Stores differ in how they say that the condition failed.
                if system.exists(path):
                    return False
                raise  # S3 answers 409 while another job's write is under way.
            return True

        return self._make(name, create, _MANY_TRIES)

    def copy(self, name: str, target: str) -> None:
        """The store does the work itself."""
        source = open_url(self.place(name))[1]
        self._make(target, lambda system, path: system.cp_file(source, path))

    def rename(self, name: str, target: str) -> None:
        system, source = open_url(self.place(name))
        if system.async_impl:  # An object store has no rename.
            self.copy(name, target)
            self.remove(name)
        else:
            self._make(target, lambda system, path: system.mv(source, path))

    def move_folder(self, name: str, target: str, marker: str) -> None:
        """Where a folder has to be copied, its `marker` arrives last and is removed first."""
        if isinstance(place := self.place(name), Path):
            return self.rename(name, target)
        files = sorted(list_files(place), key=marker.__eq__)
        for file in files:
            self.copy(f"{name}/{file}", f"{target}/{file}")
        (self / name).remove(*reversed(files))

    def remove(self, *names: str) -> None:
        """Remove these files, in this order. A name is never a pattern, and never a folder."""
        for name in names:
            with suppress(FileNotFoundError):
                self._call("rm_file", name)

    def remove_if_empty(self, folder: str = "") -> None:
        system, path = open_url(self.place(folder))
        if on_disk(system):
            with suppress(OSError):
                os.rmdir(path)

    def unused_name(self, name: str) -> str:
        """The first of `name.1`, `name.2` and so on that does not exist."""
        return next(each for number in count(1) if not self.exists(each := f"{name}.{number}"))

    def _call(self, method: str, name: str, **options: int) -> Any:
        return request(self.place(name), lambda fs, path: getattr(fs, method)(path, **options))

    def _make(self, name: str, action: Callable[[Any, str], Any], tries: int = 2) -> Any:
        def in_folder(system: Any, path: str) -> Any:
            # An object store's client is asynchronous. It has no folders, and would make a bucket.
            if not system.async_impl:
                system.makedirs(str(PurePosixPath(path).parent), exist_ok=True)
            return action(system, path)

        return request(self.place(name), in_folder, tries)


def list_files(url: URL, deep: bool = True) -> dict[str, RemoteFile]:
    """The files under `url`, by their relative names. If it is a file itself, its name is ''."""
    root = open_url(url)[1]
    found = request(url, lambda system, path: list(_files(system, path, deep)))
    names = {info["name"].removeprefix(root).lstrip("/"): info for info in found}
    return {
        name: RemoteFile(url / name if name else url, info["size"], _version(info))
        for name, info in sorted(names.items())
        # Consoles make a folder as an empty file, and a key may spell a way out of a local copy.
        if info["type"] == "file" and not name.endswith("/") and ".." not in name.split("/")
    }


def _files(system: Any, path: str, deep: bool) -> Iterator[dict[str, Any]]:
    """fsspec's own walk takes a listing that fails for an empty folder."""
    if deep and {"s3", "gs"} & set(system.protocol):  # These list a whole tree at once.
        yield from system.find(path, detail=True).values()
        return
    entries = _entries(system, path)
    if not entries:
        with suppress(FileNotFoundError):
            yield system.info(path)
    for entry in entries:
        if entry["type"] != "directory":  # A listing over HTTP has only names.
            yield system.info(entry["name"]) if entry["size"] is None else entry
        elif deep:
            yield from _files(system, entry["name"].rstrip("/"), deep)


def _entries(system: Any, path: str) -> list[dict[str, Any]]:
    with suppress(FileNotFoundError):
        itself = {(f"{path}/", "file"), (f"{path}/", "directory"), (path, "directory")}
        return [e for e in system.ls(path, detail=True) if (e["name"], e["type"]) not in itself]
    return []


def _read_range(system: Any, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
    """With the tag of the file's version, from the stores that tell it in the same answer."""
    from fsspec.asyn import sync

    span = {"Range": f"bytes={start}-{stop - 1}"}
    if "s3" in system.protocol:
        bucket, key, _ = system.split_path(path)
        answer = system.call_s3("get_object", system.req_kw, Bucket=bucket, Key=key, **span)
        return sync(system.loop, answer["Body"].read), answer.get("ETag")
    if "gs" in system.protocol:
        headers, data = system.call("GET", system.url(path), headers=span)
        return data, headers.get("x-goog-generation")
    return system.cat_file(path, start=start, end=stop), None


def _version(info: Mapping[str, Any]) -> str:
    tags = [str(info[key]) for key in ("ETag", "etag", "generation", "mtime") if info.get(key)]
    return " ".join([str(info["size"]), *tags])


def _link(path: Path, content: bytes) -> None:
    write_bytes(scratch := path.with_name(f".{uuid.uuid4().hex}"), content)
    try:
        os.link(scratch, path)  # Unlike a rename, this fails if the name is taken.
    finally:
        scratch.unlink()

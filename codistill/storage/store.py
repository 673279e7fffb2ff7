"""The files in a folder or under a URL, with one set of operations for both."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from codistill.storage.local import atomic, write_bytes
from codistill.storage.urls import URL, Location, open_url, reaching

_MOST_JSON_BYTES = 1 << 25


@dataclass(frozen=True)
class RemoteFile:
    url: URL
    size: int
    version: str
    """It changes whenever the contents do."""

    def is_current(self) -> bool:
        with reaching(self.url) as (system, path):
            return _version(system.info(path)) == self.version


class Store:
    """A file appears whole or not at all. Any failure is an `OSError` that names the file."""

    def __init__(self, root: Location) -> None:
        self.root = root

    def __truediv__(self, folder: str) -> "Store":
        return Store(self.root / folder)

    def place(self, name: str) -> Location:
        return self.root / name if name else self.root

    def exists(self, name: str) -> bool:
        with reaching(self.place(name)) as (system, path):
            return system.exists(path)

    def list(self, folder: str = "") -> dict[str, str]:
        """The names in `folder`, each with a text that changes whenever its file does."""
        with suppress(FileNotFoundError), reaching(self.place(folder)) as (system, path):
            entries = (each for each in system.ls(path, detail=True) if each["name"] != f"{path}/")
            return {PurePosixPath(entry["name"]).name: repr(entry) for entry in entries}
        return {}

    def read(self, name: str, limit: int) -> bytes:
        """At most `limit` bytes. They are copied, since a mapped file that shrinks is fatal."""
        with reaching(self.place(name)) as (system, path):
            # S3 refuses any range of an empty file.
            return system.cat_file(path, start=0, end=limit) if system.size(path) else b""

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
        with reaching(self.place(name)) as (system, path), system.open(path, "rb") as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 23):
                digest.update(block)
        return digest.hexdigest()

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic(target) as scratch, reaching(self.place(name)) as (system, path):
            system.get_file(path, str(scratch))

    def write(self, name: str, content: bytes | Path) -> None:
        """An object store's client divides a large file into parts, and retries each."""
        with self._writing(name) as (system, path):
            if isinstance(content, Path):
                system.put_file(str(content), path)
            elif _on_disk(system):
                write_bytes(Path(path), content)
            else:
                system.pipe_file(path, content)

    def create(self, name: str, content: bytes) -> bool:
        """Write `name` unless it exists. Of several jobs that try at once, one gets True."""
        with self._writing(name) as (system, path):
            try:
                if _on_disk(system):
                    _link(Path(path), content)
                else:
                    system.pipe_file(path, content, mode="create")
            except OSError:  # Stores differ in how they say that the condition failed.
                if system.exists(path):
                    return False
                raise
        return True

    def copy(self, name: str, target: str) -> None:
        """The store does the work itself."""
        with self._writing(target) as (system, path):
            system.cp_file(open_url(self.place(name))[1], path)

    def rename(self, name: str, target: str) -> None:
        """An object store has no rename, so there this is a copy and a removal."""
        with self._writing(target) as (system, path):
            source = open_url(self.place(name))[1]
            if system.async_impl:
                system.cp_file(source, path)
                system.rm_file(source)
            else:
                system.mv(source, path)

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
            with suppress(FileNotFoundError), reaching(self.place(name)) as (system, path):
                system.rm_file(path)

    def remove_if_empty(self, folder: str = "") -> None:
        with suppress(OSError), reaching(self.place(folder)) as (system, path):
            if _on_disk(system):
                os.rmdir(path)

    def unused_name(self, name: str) -> str:
        """The first of `name.1`, `name.2` and so on that does not exist."""
        return next(each for number in count(1) if not self.exists(each := f"{name}.{number}"))

    @contextmanager
    def _writing(self, name: str) -> Iterator[tuple[Any, str]]:
        with reaching(self.place(name)) as (system, path):
            # An object store's client is asynchronous. It has no folders, and would make a bucket.
            if not system.async_impl:
                system.makedirs(str(PurePosixPath(path).parent), exist_ok=True)
            yield system, path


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


def _version(info: Mapping[str, Any]) -> str:
    tag = next((info[key] for key in ("ETag", "etag", "mtime") if info.get(key)), "")
    return f"{info['size']} {tag}"


def _on_disk(system: Any) -> bool:
    """Whether it is this machine's file system, which a file:// URL names too."""
    return getattr(system, "local_file", False)


def _link(path: Path, content: bytes) -> None:
    write_bytes(scratch := path.with_name(f".{uuid.uuid4().hex}"), content)
    try:
        os.link(scratch, path)  # Unlike a rename, this fails if the name is taken.
    finally:
        scratch.unlink()

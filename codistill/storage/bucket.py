"""Small files that separate jobs leave for each other, in a folder or in an object store."""

import os
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath

from codistill.storage.local import atomic
from codistill.storage.remote import make_parent, put
from codistill.utils.urls import URL, Location, open_url, reaching


class Bucket:
    """A file appears whole or not at all. Any failure is an `OSError` that names the file."""

    def __init__(self, root: Location) -> None:
        system, path = open_url(root)
        self.root = (
            Path(path) if isinstance(root, URL) and getattr(system, "local_file", False) else root
        )

    def list(self, folder: str = "") -> dict[str, str]:
        """The names in `folder`, each with a text that changes whenever its file does."""
        with suppress(FileNotFoundError), reaching(self.place(folder)) as (system, path):
            entries = system.ls(path, detail=True)
            return {PurePosixPath(entry["name"]).name: repr(entry) for entry in entries}
        return {}

    def read(self, name: str, limit: int) -> bytes:
        """At most `limit` bytes. They are copied, since a mapped file that shrinks is fatal."""
        with reaching(self.place(name)) as (system, path):
            # S3 refuses any range of an empty file.
            return system.cat_file(path, start=0, end=limit) if system.size(path) else b""

    def write(self, name: str, content: bytes) -> None:
        if isinstance(place := self.place(name), URL):
            return put(content, place)
        place.parent.mkdir(parents=True, exist_ok=True)
        with atomic(place) as scratch:
            scratch.write_bytes(content)

    def create(self, name: str, content: bytes) -> bool:
        """Write `name` unless it exists. Of several jobs that try at once, one gets True."""
        with reaching(self.place(name)) as (system, path):
            try:
                if isinstance(self.root, Path):
                    self._link(name, content, Path(path))
                else:
                    make_parent(system, path)
                    system.pipe_file(path, content, mode="create")
            except OSError:  # Stores differ in how they say that the condition failed.
                if system.exists(path):
                    return False
                raise
        return True

    def remove(self, name: str) -> None:
        """Remove a file, or a folder with all that it holds."""
        with suppress(FileNotFoundError), reaching(self.place(name)) as (system, path):
            system.rm(path, recursive=True)

    def place(self, name: str) -> Location:
        return self.root / name if name else self.root

    def _link(self, name: str, content: bytes, path: Path) -> None:
        scratch = path.with_name(f".{uuid.uuid4().hex}")
        self.write(str(PurePosixPath(name).with_name(scratch.name)), content)
        try:
            os.link(scratch, path)  # Unlike a rename, this fails if the name is taken.
        finally:
            scratch.unlink()

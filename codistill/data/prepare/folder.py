"""The output folder, which many jobs may fill at once. It is no input until it is full."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from codistill.data.shards.tokens import SUFFIX
from codistill.data.tokenizer.finding import find_vocabulary
from codistill.data.tokenizer.vocabulary import VOCABULARY_FILES, Vocabulary
from codistill.errors import InputError, abridged
from codistill.storage.cache import cache_folder, folder_name
from codistill.storage.clients import on_disk, open_url, request
from codistill.storage.local import remove_scratch, sync, writing
from codistill.storage.outputs import STAGING, blaming, manifest_name
from codistill.storage.store import Store
from codistill.storage.urls import Location

FORMAT_VERSION = 2
"""It changes whenever a task would write something else, so that two releases never share a job."""
SUMMARY = "prepared.json"
TASKS = ".codistill-tasks"
_SHARD_SUFFIXES = (".hdf5", SUFFIX)


@dataclass(frozen=True)
class Folder:
    place: Location
    inputs: str
    """A digest of the text and the flags. Only jobs with the same one may work here."""

    def open(self, given: Vocabulary | None) -> dict[str, Any]:
        """The stored plan, if there is one. A folder that holds other work is refused."""
        # They are read in this order because another job may be writing them, in the opposite one.
        names = set(self._store.list()) - {STAGING, TASKS}
        manifest = self._store.read_json(manifest_name(self.place))
        if plan := self._own(manifest):
            return plan
        if self.summary():
            return {}
        if manifest and "inputs" in manifest:
            raise self._taken()
        if not isinstance(self.place, Path) and names:
            taken = abridged(sorted(names))
            raise InputError(f"{self.place} is not empty ({taken}); choose another --output_dir")
        used = sorted(name for name in names if name.endswith(_SHARD_SUFFIXES) or name == SUMMARY)
        found = find_vocabulary(self.place) if given and isinstance(self.place, Path) else None
        alike = [each and (each.fingerprint, each.lowercase) for each in (found, given)]
        if not found or alike[0] != alike[1]:
            used += [name for name in VOCABULARY_FILES if name in names]
        if used:
            raise InputError(
                f"{self.place / used[0]} already exists; choose another --output_dir, or remove it"
            )
        return {}

    def begin(self, plan: dict[str, Any]) -> dict[str, Any]:
        """Store the plan, unless another job just has. Return the one that counts."""
        if not self.is_begun():
            self._write(manifest_name(self.place), self._stamped(plan))
        if stored := self._own(self._store.read_json(manifest_name(self.place))):
            return stored
        raise self._taken()

    def is_begun(self) -> bool:
        return self._store.exists(manifest_name(self.place))

    def summary(self) -> dict[str, Any]:
        """What `finish` was given, or nothing if the work is unfinished."""
        summary = self._own(self._store.read_json(SUMMARY))
        return summary if summary and self.has_shards() else {}

    def finish(self, summary: dict[str, Any]) -> None:
        self._write(SUMMARY, self._stamped(summary))

    def has_shards(self) -> bool:
        return any(name.endswith(_SHARD_SUFFIXES) for name in self._store.list())

    def tidy(self) -> None:
        """Remove the plan and the tasks' files, unless they are another job's."""
        manifest = self._store.read_json(name := manifest_name(self.place))
        if manifest is None or self._own(manifest):
            remove_scratch(self._scratch)
            self._store.remove(*(f"{TASKS}/{each}" for each in self._store.list(TASKS)), name)
            self._store.remove_if_empty(TASKS)
            self._store.remove_if_empty(STAGING)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A local folder for one task."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        with (
            blaming(self.place, self._scratch),
            TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder,
        ):
            yield Path(folder)

    def publish(self, scratch: Path) -> None:
        """Move the visible files of a scratch folder into place."""
        if (manifest := self._store.read_json(manifest_name(self.place))) and not self._own(
            manifest
        ):
            raise self._taken()
        if not manifest:
            raise InputError(
                f"this machine sees no unfinished work in {self.place}; --output_dir must be a "
                "URL, or a folder that all machines share"
            )
        for path in sorted(scratch.glob("[!.]*")):
            if isinstance(self.place, Path):
                sync(path)
                path.replace(self.place / path.name)
                sync(self.place)
            else:
                self._store.write(path.name, path)

    def missing(self, step: str, count: int) -> list[int]:
        done = self._store.list(TASKS)
        return [number for number in range(count) if f"{step}.{number}" not in done]

    def has(self, step: str, number: int) -> bool:
        return self._store.exists(f"{TASKS}/{step}.{number}")

    def write(self, step: str, number: int, content: bytes) -> None:
        self._write(f"{TASKS}/{step}.{number}", content)

    def read(self, step: str, number: int, start: int = 0, stop: int | None = None) -> bytes:
        place = self.place / f"{TASKS}/{step}.{number}"
        return request(place, lambda system, path: system.cat_file(path, start=start, end=stop))

    @property
    def _store(self) -> Store:
        return Store(self.place)

    @property
    def _scratch(self) -> Path:
        if isinstance(self.place, Path):
            return self.place / TASKS / "scratch"
        return cache_folder() / "uploads" / folder_name(self.place) / "tasks"

    def _write(self, name: str, content: bytes) -> None:
        """Other jobs may be writing the same bytes there."""
        if not on_disk(open_url(self.place)[0]):
            return self._store.write(name, content)
        with writing(self.place):
            self._store.write(unique := f"{TASKS}/.{uuid.uuid4().hex}", content)
            self._store.rename(unique, name)

    def _stamped(self, content: dict[str, Any]) -> bytes:
        stamp = {"format": FORMAT_VERSION, "inputs": self.inputs}
        return json.dumps(stamp | {"prepare": content}).encode()

    def _own(self, stored: dict[str, Any] | None) -> dict[str, Any]:
        ours = stored and (stored.get("format"), stored.get("inputs")) == (
            FORMAT_VERSION,
            self.inputs,
        )
        return stored["prepare"] if stored and ours else {}

    def _taken(self) -> InputError:
        return InputError(
            f"another job is writing {self.place}, or left it unfinished, with other text or "
            "flags; run its command again, remove the folder, or choose another --output_dir"
        )

"""A run's folder in a store. It has the same files as on a disk, and one that names its job.

A store has no rename, but each file appears whole, and a listing shows it at once. So a snapshot
is committed as on a disk: by a marker that is written last, and removed first.
"""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from codistill.checkpoint.cleanup import OUR_FILES
from codistill.checkpoint.snapshot import MARKER, UNFINISHED, Snapshot, snapshot_name, step_of
from codistill.storage.remote import RemoteFile, copy, list_files, numbered_url, put, remove
from codistill.utils.errors import logger
from codistill.utils.urls import URL, reaching

FORMAT_VERSION = 1
JOB_RECORD = "job.json"


@dataclass(frozen=True)
class StoredRun:
    url: URL

    def job(self) -> str | None:
        """The last job to have started here, which alone may write."""
        with suppress(FileNotFoundError), reaching(self.url / JOB_RECORD) as (system, path):
            content = system.cat_file(path)
            with suppress(ValueError, LookupError, TypeError):
                return json.loads(content)["job"]
        return None

    def take(self, job: str) -> None:
        put(json.dumps({"format": FORMAT_VERSION, "job": job}).encode(), self.url / JOB_RECORD)

    def folder(self, step: int) -> URL:
        return self.url / snapshot_name(step)

    def snapshots(self) -> dict[int, dict[str, RemoteFile]]:
        """The files of each, whether or not it is whole."""
        found: dict[int, dict[str, RemoteFile]] = defaultdict(dict)
        for path, file in list_files(self.url / "snapshots").items():
            folder, _, name = path.partition("/")
            if (step := step_of(folder)) is not None and name:
                found[step][name] = file
        return dict(found)

    def begin(self, step: int) -> None:
        put(b"", self.folder(step) / UNFINISHED)

    def lacking(self, snapshot: Snapshot) -> list[str]:
        sizes = {k: v.size for k, v in list_files(self.folder(snapshot.position.step)).items()}
        return [name for name, about in snapshot.files.items() if sizes.get(name) != about["bytes"]]

    def commit(self, snapshot: Snapshot) -> None:
        folder = self.folder(snapshot.position.step)
        put(snapshot.folder / MARKER, folder / MARKER)
        remove(folder / UNFINISHED)

    def discard(self, step: int) -> None:
        """Anything that the user put in the folder stays."""
        self.begin(step)
        files = list_files(self.folder(step))
        for pattern in OUR_FILES:
            for name in (name for name in files if fnmatchcase(name, pattern)):
                remove(files[name].url)

    def unfinished(self) -> list[int]:
        found = self.snapshots().items()
        return [step for step, files in found if UNFINISHED in files and MARKER not in files]

    def go_back(self, step: int, metrics: list[str]) -> None:
        """Make it the folder of a run at `step`. Later snapshots are set aside, not deleted."""
        for number in self.unfinished():
            self.discard(number)
        later = {number: files for number, files in self.snapshots().items() if number > step}
        if not later and (step or not metrics):
            return
        aside = StoredRun(numbered_url(self.url / "set-aside"))
        for name in metrics:
            copy(self.url / name, aside.url / name)
        for number, files in later.items():
            names = sorted(files, key=MARKER.__eq__)
            for name in names:
                copy(files[name].url, aside.folder(number) / name)
            for name in reversed(names):
                remove(files[name].url)
        logger.warning(
            f"moved the metrics and {len(later)} snapshot(s) later than step {step} to {aside.url}"
        )

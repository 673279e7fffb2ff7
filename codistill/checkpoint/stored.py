"""A run's folder in a store. It has the same files as on a disk, and one that names its job.

A store has no rename, but each file appears whole, and a listing shows it at once. So a snapshot
is committed as on a disk: by a marker that is written last, and removed first.
"""

from dataclasses import dataclass

from codistill.checkpoint.snapshot import MARKER, UNFINISHED, Snapshot, snapshot_name, step_of
from codistill.errors import InputError
from codistill.storage.claim import Claim
from codistill.storage.store import Store, list_files
from codistill.storage.urls import URL

JOB_RECORD = "job.json"


@dataclass(frozen=True)
class StoredRun:
    url: URL

    @property
    def store(self) -> Store:
        return Store(self.url)

    def job(self) -> str | None:
        """The last job to have started here, which alone may write."""
        if (record := self.store.read_json(JOB_RECORD)) is None:
            return None
        if record.keys() != {"format", "job"}:
            raise InputError(f"{self.url / JOB_RECORD} is not a run's; use a new --output_dir")
        return record["job"]

    def claim(self, job: str) -> Claim:
        return Claim(self.store, JOB_RECORD, job)

    def committed_steps(self) -> set[int]:
        paths = (path.partition("/") for path in list_files(self.url / "snapshots"))
        steps = (step_of(folder) for folder, _, name in paths if name == MARKER)
        return {step for step in steps if step is not None}

    def begin(self, step: int) -> None:
        self.store.write(f"{snapshot_name(step)}/{UNFINISHED}", b"")

    def lacking(self, snapshot: Snapshot) -> list[str]:
        files = list_files(self.url / snapshot_name(snapshot.position.step))
        sizes = {name: file.size for name, file in files.items()}
        return [name for name, about in snapshot.files.items() if sizes.get(name) != about["bytes"]]

    def commit(self, snapshot: Snapshot, claim: Claim) -> None:
        folder = snapshot_name(snapshot.position.step)
        claim.write({f"{folder}/{MARKER}": snapshot.folder / MARKER})
        self.store.remove(f"{folder}/{UNFINISHED}")

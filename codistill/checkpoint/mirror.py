"""Uploading a run's working folders to its store, beside training.

Each node has a working folder, with the files of the teams that it leads, and a thread that
uploads them. Rank 0's thread decides what is sent and removed, and writes each marker once all
the nodes' parts have arrived. They talk through the job's key-value store, never a process group.
A second thread on each node removes local snapshots, so that a store that hangs cannot fill a disk.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from torch.distributed import DistError, Store

from codistill.checkpoint.cleanup import discard, own_snapshots, surplus
from codistill.checkpoint.snapshot import (
    MARKER,
    RUN_RECORD,
    START_RECORD,
    Snapshot,
    snapshot_folder,
    snapshot_folders,
    snapshot_name,
)
from codistill.checkpoint.stored import StoredRun
from codistill.errors import InputError, explain, logger
from codistill.storage.local import remove_scratch, write_text

GROWING_FILES = (
    RUN_RECORD,
    START_RECORD,
    "metrics.*.jsonl",
    "trackers/*.json",
    "tensorboard/*/events.*",
)
"""What is uploaded again whenever it has changed."""
_METRICS_SECONDS = 60.0
_ROUND_SECONDS = 1.0  # Google Cloud Storage takes one write a second to each name.
_RETRY_SECONDS = 5.0
_POLL_SECONDS = 0.1
_ANNOUNCED = "snapshot/announced"


def announce(store: Store, snapshot: Snapshot, last_finite_step: int) -> None:
    """Tell rank 0's mirror, which may be on another node, that every team has written its part."""
    news = snapshot.position.step, (snapshot.folder / MARKER).read_text(), last_finite_step
    store.set(f"{_ANNOUNCED}/{store.add(_ANNOUNCED, 1)}", json.dumps(news))


def stamps(folder: Path) -> dict[str, str]:
    """For each growing file, a text that changes whenever it does."""
    found = {path: path.stat() for pattern in GROWING_FILES for path in folder.glob(pattern)}
    return {
        path.relative_to(folder).as_posix(): f"{status.st_size} {status.st_mtime_ns}"
        for path, status in found.items()
    }


class Mirror:
    """One node's thread, which does as rank 0's says."""

    def __init__(
        self, run: StoredRun, folder: Path, job: str, sent: dict[str, str], store: Store, rank: int
    ) -> None:
        """`sent` has the `stamps` of the files that the store has, such as other nodes' metrics."""
        self.run, self.folder, self.claim, self.sent = run, folder, run.claim(job), sent
        self.store, self.rank = store, rank
        self._keys = (f"mirror/{job}/{number}" for number in count())
        self._needed_key = f"mirror/{job}/needed"
        self._tidier = threading.Thread(target=self._keep_tidy, name="mirror tidier", daemon=True)
        self._finishing = threading.Event()
        self._outcome: Future[None] = Future()

    def start(self, on_failure: Callable[[], None] = lambda: None) -> None:
        def work() -> None:
            try:
                self._serve()
                self._outcome.set_result(None)
            except Exception as error:
                self._outcome.set_exception(error)
                on_failure()

        # A daemon, so that a store that hangs cannot keep a failed job alive.
        threading.Thread(target=work, name="mirror", daemon=True).start()
        self._tidier.start()

    def finish(self) -> None:
        """Wait, however long it takes, until the store has everything."""
        self._finishing.set()
        self._tidier.join()
        self._outcome.result()

    def send(self, step: int = 0, names: Sequence[str] = ()) -> None:
        """Upload those of a snapshot's files that are here, after the metrics that lead to it."""
        found = stamps(self.folder).items()
        grown = {name: stamp for name, stamp in found if self.sent.get(name) != stamp}
        self.claim.write({name: (self.folder / name).read_bytes() for name in grown})
        self.sent.update(grown)
        for name in (f"{snapshot_name(step)}/{name}" for name in names):
            if (self.folder / name).exists():
                self.claim.write({name: self.folder / name})

    def free(self, through: float = math.inf, needed: Sequence[int] = ()) -> None:
        """Remove the local snapshots up to a step, apart from those that are yet to be sent."""
        for step, folder in snapshot_folders(self.folder).items():
            if step <= through and step not in needed:
                remove_scratch(folder)

    def _keep_tidy(self) -> None:
        while not wait([self._outcome], _ROUND_SECONDS).done:
            with suppress(OSError, DistError):  # The other thread reports these.
                self._tidy()

    def _tidy(self) -> None:
        if self.store.check([self._needed_key]):
            self.free(*json.loads(self.store.get(self._needed_key)))

    def _serve(self) -> None:
        for key in self._keys:
            if (order := self._receive(key)) is None:
                return
            self.store.set(f"{key}/{self.rank}", json.dumps(self._try_to_send(*order)))

    def _try_to_send(self, *order: Any) -> str | None:
        """What went wrong, if anything."""
        try:
            self.send(*order)
        except (OSError, InputError) as error:
            return explain(error)
        return None

    def _receive(self, key: str) -> Any:
        while not self.store.check([key]):  # A blocking call would time out.
            time.sleep(_POLL_SECONDS)
        return json.loads(self.store.get(key))


class LeadingMirror(Mirror):
    """Rank 0's. It always sends the newest snapshot next, so a slow store gets fewer of them."""

    def __init__(self, *node: Any, followers: Sequence[int], keep: int) -> None:
        super().__init__(*node)
        self.followers, self.keep = followers, keep
        self._snapshots = {each.position.step: each for each in own_snapshots(self.folder)}
        self._stored = self.run.committed_steps()
        self._begun: set[int] = set()
        self._sending: int | None = None
        self._lock = threading.Lock()  # For `_snapshots` and `_sending`, which both threads use.
        self._announcements = self._newest = self._last_finite_step = 0

    @property
    def _unsent(self) -> list[int]:
        return sorted(self._snapshots.keys() - self._stored)

    def _serve(self) -> None:
        due, failing = time.monotonic() + _METRICS_SECONDS, False
        try:
            while True:
                last = self._finishing.is_set()
                self._tidy()
                try:
                    if last or failing or self._unsent or time.monotonic() > due:
                        self._round()
                        due = time.monotonic() + _METRICS_SECONDS
                except OSError as error:
                    if not failing:
                        logger.warning(
                            f"warning: cannot upload ({explain(error)}); snapshots wait in "
                            f"{self.folder} until they can be sent"
                        )
                    failing = True
                    time.sleep(_RETRY_SECONDS)
                    continue
                if failing:
                    logger.warning(f"{self.run.url} is back")
                failing = False
                if last and not self._unsent:
                    return
                self._finishing.wait(_ROUND_SECONDS)
        finally:
            self.store.set(next(self._keys), json.dumps(None))

    def _tidy(self) -> None:
        with self._lock:
            self._take_announcements()
            for step in self._surplus(self._snapshots.keys()) - self._stored - {self._sending}:
                del self._snapshots[step]
            self.store.set(self._needed_key, json.dumps([self._newest, self._unsent]))
            super()._tidy()

    def _take_announcements(self) -> None:
        while self.store.check([key := f"{_ANNOUNCED}/{self._announcements + 1}"]):
            self._newest, marker, self._last_finite_step = self._receive(key)
            folder = snapshot_folder(self.folder, self._newest)
            if not (folder / MARKER).exists():
                write_text(folder / MARKER, marker)
            self._snapshots[self._newest] = Snapshot.open(folder)
            self.store.delete_key(key)
            self._announcements += 1

    def _round(self) -> None:
        self.claim.check()
        with self._lock:
            step = self._sending = max(self._unsent, default=None)
        if step is None:
            self._send_everywhere()
        elif self._upload(step):
            self._stored.add(step)
        elif self._announcements:
            folder = self._snapshots[step].folder
            raise InputError(f"part of {folder} was removed before its upload")
        else:  # An earlier job left it, and one of that job's nodes is not in this one.
            with self._lock:
                del self._snapshots[step]
        self._prune()

    def _upload(self, step: int) -> bool:
        snapshot = self._snapshots[step]
        names = self.run.lacking(snapshot) if step in self._begun else list(snapshot.files)
        self.run.begin(step)
        self._begun.add(step)
        self._send_everywhere(step, names)
        if self.run.lacking(snapshot):
            return False
        self.run.commit(snapshot, self.claim)
        return True

    def _prune(self) -> None:
        """Only a snapshot that the store has in full can take the place of an older one there."""
        with self._lock:
            abandoned = self._begun - self._snapshots.keys()
            replaced = self._surplus(self._stored & self._snapshots.keys())
        for step in sorted(replaced | abandoned):
            self.claim.check()
            discard(self.run.store / snapshot_name(step))
            with self._lock:
                self._snapshots.pop(step, None)
            self._stored.discard(step)
            self._begun.discard(step)

    def _surplus(self, steps: Iterable[int]) -> set[int]:
        if not self._announcements:  # It is not yet known which are worth keeping.
            return set()
        snapshots = [self._snapshots[step] for step in sorted(steps, reverse=True)]
        return {s.position.step for s in surplus(snapshots, self.keep, self._last_finite_step)}

    def _send_everywhere(self, *order: Any) -> None:
        self.store.set(key := next(self._keys), json.dumps(order))
        replies = [f"{key}/{rank}" for rank in self.followers]
        faults = [self._try_to_send(*order), *map(self._receive, replies)]
        for each in (key, *replies):
            self.store.delete_key(each)
        if fault := next(filter(None, faults), None):
            self.claim.check()
            raise OSError(fault)

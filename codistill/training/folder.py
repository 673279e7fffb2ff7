"""The output folder: one job at a time, one run, and nothing of another's overwritten."""

import errno
import fcntl
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from codistill.errors import InputError, notice
from codistill.files import read_json, write_json
from codistill.training.options import TrainOptions
from codistill.training.snapshots.format import MARKER, snapshot_folders
from codistill.training.snapshots.resume import refuse_changes

FORMAT_VERSION = 1
_RECORD = "run.json"
# How long a network file system may take to show a new file, or to free a dead job's lock.
_SETTLE_SECONDS = 5


@contextmanager
def locked(options: TrainOptions) -> Iterator[None]:
    """Keep other jobs out of the output folder, and from publishing in this team's name."""
    folder, exchange, team = options.output_dir, options.exchange_dir, options.team_index
    remedy = "give each team its own --output_dir" if exchange else "use a new --output_dir"
    with ExitStack() as stack:
        taken = f"another job is running in {folder}; stop it, or {remedy}"
        stack.enter_context(_lock(folder / ".lock", taken))
        if exchange:
            taken = f"another job is team {team} in {exchange}; give each its own --team_index"
            stack.enter_context(_lock(exchange / f".lock.{team}", taken))
        yield


@contextmanager
def _lock(path: Path, refusal: str) -> Iterator[None]:
    """The system frees the lock when its holder dies, however it dies."""
    folder = path.parent
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Forks do not inherit this kind.
                break
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    notice(f"{folder} cannot be locked ({error.strerror}); run one job at a time")
                    break
                if time.monotonic() > deadline:
                    raise InputError(refusal) from None
                time.sleep(0.2)
        yield


def await_file(path: Path, patience: float = _SETTLE_SECONDS) -> bool:
    """Whether a file that another rank has just made can be seen from here."""
    deadline = time.monotonic() + patience
    while path not in path.parent.glob(path.name):  # Listing refreshes what NFS has cached.
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def check_folder(options: TrainOptions, settings: dict[str, Any]) -> None:
    """In a folder with no snapshot, whatever would be replaced must come from this same run."""
    folder = options.output_dir
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file; name a folder")
    used = [path for path in folder.glob("metrics.*.jsonl") if path.stat().st_size]
    record = read_json(folder / _RECORD) if (folder / _RECORD).exists() else None
    if record is None or "settings" not in record:
        for path in (*used, *folder.glob(_RECORD), *snapshot_folders(folder).values()):
            raise InputError(f"{path} belongs to another run; use a new --output_dir")
    elif used:
        refuse_changes(record["settings"], settings, options, folder)


def claim(options: TrainOptions, settings: dict[str, Any], step: int) -> None:
    """Make the folder that of a run at `step`. Later snapshots are set aside, not deleted."""
    folder = options.output_dir
    later = []
    for number, snapshot in snapshot_folders(folder).items():
        if not (snapshot / MARKER).exists():
            shutil.rmtree(snapshot)  # Never committed, or half pruned.
        elif number > step:
            later.append(snapshot)
    if later:
        aside = next(path for n in count(1) if not (path := folder / f"set-aside.{n}").exists())
        (aside / "snapshots").mkdir(parents=True)
        for metrics in folder.glob("metrics.*.jsonl"):
            shutil.copy(metrics, aside)
        for snapshot in later:
            snapshot.rename(aside / "snapshots" / snapshot.name)
        notice(f"moved {len(later)} snapshot(s) later than step {step} to {aside}")
    record = {"format": FORMAT_VERSION, "settings": settings, "options": options.as_json()}
    write_json(folder / _RECORD, record)

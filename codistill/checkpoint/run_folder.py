"""The output folder: one job at a time, one run, and nothing of another's overwritten."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from codistill.checkpoint.changes import refuse_changes
from codistill.checkpoint.cleanup import discard
from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.snapshot import (
    MARKER,
    RUN_RECORD,
    UNFINISHED,
    RunRecord,
    snapshot_folders,
    snapshot_name,
    step_of,
)
from codistill.errors import InputError, logger
from codistill.metrics.jsonl import metrics_files
from codistill.storage.files import read_json
from codistill.storage.local import lock, write_json
from codistill.storage.store import Store
from codistill.storage.urls import Location

FORMAT_VERSION = 1


@contextmanager
def locked(folder: Path, exchange: Location | None, team: int | None) -> Iterator[None]:
    """Keep other jobs out of the output folder, and from publishing in this team's name."""
    remedy = "give each team its own --output_dir" if exchange else "use a new --output_dir"
    with ExitStack() as stack:
        taken = f"another job is running in {folder}; stop it, or {remedy}"
        stack.enter_context(lock(folder / ".lock", taken))
        if isinstance(exchange, Path):
            taken = f"another job is team {team} in {exchange}; give each its own --team_index"
            stack.enter_context(lock(exchange / f".lock.{team}", taken))
        yield


def check_folder(config: CheckpointConfig, settings: dict[str, Any]) -> None:
    """In a folder with no snapshot, whatever would be replaced must come from this same run."""
    folder = config.output_dir
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file; name a folder")
    used = used_metrics(folder)
    record = read_json(folder / RUN_RECORD) if (folder / RUN_RECORD).exists() else {}
    if not ({"format", "options"} <= record.keys() and isinstance(record.get("settings"), dict)):
        for path in (*used, *folder.glob(RUN_RECORD), *snapshot_folders(folder).values()):
            raise InputError(f"{path} belongs to another run; use a new --output_dir")
    elif used:
        refuse_changes(record["settings"], settings, config, folder)


def go_back(run: Store, step: int, metrics: Sequence[Path]) -> None:
    """Make it the folder of a run at `step`. Later snapshots are set aside, not deleted."""
    later = []
    for number in sorted({step_of(name) or 0 for name in run.list("snapshots")}):
        folder = run / snapshot_name(number)
        if folder.list().keys() & {UNFINISHED, MARKER} == {UNFINISHED}:
            discard(folder)
        if number > step and folder.list():
            later.append(snapshot_name(number))
    if not later and (step or not metrics):
        return
    aside = run.unused_name("set-aside")
    for path in metrics:
        run.copy(path.name, f"{aside}/{path.name}")
    for name in later:
        run.move_folder(name, f"{aside}/{name}", MARKER)
    logger.warning(
        f"moved the metrics and {len(later)} snapshot(s) later than step {step} to "
        f"{run.place(aside)}"
    )


def used_metrics(folder: Path) -> list[Path]:
    return [path for path in metrics_files(folder).values() if path.stat().st_size]


def write_record(folder: Path, record: RunRecord) -> None:
    write_json(folder / RUN_RECORD, {"format": FORMAT_VERSION} | record._asdict())

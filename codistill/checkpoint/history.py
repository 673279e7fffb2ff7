"""The options of the run that a job is about to go on with, read before the job starts."""

from pathlib import Path
from typing import Any, NamedTuple

from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.migrate import migrated
from codistill.checkpoint.search import committed
from codistill.checkpoint.snapshot import RUN_FILES, RUN_RECORD
from codistill.errors import InputError, explain
from codistill.metrics.jsonl import metrics_files, rows_until
from codistill.storage.copies import local_copy, named_as
from codistill.storage.store import Store
from codistill.storage.urls import Location


class StoredOptions(NamedTuple):
    values: dict[str, Any]
    phase: int
    own: bool
    """Whether they are in the job's output folder, and not in that of `--resume_from`."""


def stored_options(config: CheckpointConfig) -> StoredOptions | None:
    found = _read(config.output, config)
    if found is None and config.resume_from:
        found = _read(config.resume_from, config)
    return found


def _read(run: Location, config: CheckpointConfig) -> StoredOptions | None:
    own = run == config.output
    try:
        folder = local_copy(run, RUN_FILES)
    except OSError as error:  # Most often the URL or the credentials are wrong.
        raise InputError(explain(error)) from error
    with named_as(run, folder):
        snapshots = [each for each in committed(folder) if each.position.phase <= config.phase]
        saved_in_phase = snapshots and snapshots[0].position.phase == config.phase
        if own and not saved_in_phase and (options := _of_unsaved_job(folder, config.phase)):
            return StoredOptions(migrated(options), config.phase, own)
    if not snapshots:
        return None
    chosen = snapshots[0]
    # Once a job has gone back, the snapshots that follow are its own.
    if not own or chosen.options["resume_step"] != config.resume_step:
        chosen = next((s for s in snapshots if s.position.step == config.resume_step), chosen)
    return StoredOptions(migrated(chosen.options), chosen.position.phase, own)


def _of_unsaved_job(folder: Path, phase: int) -> dict[str, Any] | None:
    """A job that logged nothing, as when it ran out of memory at once, binds no later one."""
    options = (Store(folder).read_json(RUN_RECORD) or {}).get("options")
    if not isinstance(options, dict) or bool(options.get("phase2")) != (phase == 2):
        return None
    rows = (row for path in metrics_files(folder).values() for row in rows_until(path, 1 << 63))
    return options if any(row.get("phase") == phase for row in rows) else None

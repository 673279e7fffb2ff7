"""The options of the run that a job is about to go on with, read before the job starts."""

from typing import Any, NamedTuple

from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.migrate import migrated
from codistill.checkpoint.resume import committed
from codistill.checkpoint.run_folder import used_metrics
from codistill.checkpoint.search import candidates
from codistill.checkpoint.snapshot import RUN_FILES, RUN_RECORD
from codistill.storage.copies import local_copy, named_as
from codistill.utils.files import read_json
from codistill.utils.urls import Location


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
    with named_as(run, folder := local_copy(run, RUN_FILES)):
        snapshots = [each for each in map(committed, candidates(folder)) if each]
        snapshots = [each for each in snapshots if each.position.phase <= config.phase]
        if snapshots:
            chosen = snapshots[0]
            # Once a job has gone back, the snapshots that follow are its own.
            if not own or chosen.options["resume_step"] != config.resume_step:
                chosen = next(
                    (s for s in snapshots if s.position.step == config.resume_step), chosen
                )
            return StoredOptions(migrated(chosen.options), chosen.position.phase, own)
        # A job that logged nothing, as when it ran out of memory, binds no later one.
        if own and used_metrics(folder) and (folder / RUN_RECORD).exists():
            options = read_json(folder / RUN_RECORD).get("options")
            if isinstance(options, dict):
                return StoredOptions(migrated(options), 2 if options.get("phase2") else 1, own)
    return None

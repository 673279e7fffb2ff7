"""Verifying a run's snapshots, or describing shards and reading all their rows."""

from pathlib import Path

from codistill.checkpoint.best import best_first
from codistill.checkpoint.choosing import Pick, unfinished
from codistill.checkpoint.search import candidates, faults
from codistill.checkpoint.snapshot import RUN_FILES, DamagedSnapshotError, Snapshot, is_partial
from codistill.compat.checkpoint import checkpoint_files
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import find_shards, shards_vocabulary
from codistill.data.shards.survey import survey
from codistill.errors import InputError, no_effect
from codistill.models.config import limits_of, read_config
from codistill.options.presets import find_preset
from codistill.storage.copies import local_copy
from codistill.storage.urls import Location


def inspect(place: Location, config_file: Path | None) -> bool:
    """Print what is there, and return whether any of it is damaged."""
    path = local_copy(place, RUN_FILES)
    folders, older = candidates(path), checkpoint_files(path)
    for _, files in reversed(older):
        print(*files.values(), " from an older trainer, with no checksum")
    if not folders and (path / "run.json").exists() and not older:
        raise InputError(f"{place} holds no snapshots")
    if not folders and not older:
        return _shards(place, config_file)
    if config_file:
        no_effect("config_file", f"it applies only to shards, and {place} is a run")
    damaged, intact = False, list[Snapshot]()
    for folder in reversed(folders):
        try:
            line = f"{folder}  {_verified(snapshot := Snapshot.open(folder))}"
            intact.insert(0, snapshot)
        except DamagedSnapshotError as error:
            line = str(error)
            damaged |= not is_partial(folder)  # A partial one may be being written now.
        print(line.replace(str(path), str(place)))
    for best in best_first(intact)[:1]:
        print(f"best: {Pick(best, unfinished(best.snapshot))}")
    return damaged


def _shards(path: Location, config_file: Path | None) -> bool:
    splits = find_shards(str(path))
    vocabulary = shards_vocabulary(str(path))
    size = len(vocabulary) if vocabulary else None
    limits = Limits(size or 1 << 31, 1 << 31, 1 << 7, vocabulary)
    if config_file:
        config = find_preset(config_file, ".json", "--config_file")
        limits = limits_of(read_config(config, size), vocabulary=vocabulary)
    damaged = False
    for line, sound in survey(splits, limits):
        print(line, flush=True)
        damaged |= not sound
    return damaged


def _verified(snapshot: Snapshot) -> str:
    if found := faults(snapshot, snapshot.files):
        raise DamagedSnapshotError("\n".join(found))
    at, size = snapshot.position, sum(file["bytes"] for file in snapshot.files.values())
    return (
        f"ok  step {at.step}  phase {at.phase}, {at.phase_step}/{snapshot.settings['max_steps']}  "
        f"{snapshot.num_teams} team(s)  {size / 1e6:,.1f} MB"
    )

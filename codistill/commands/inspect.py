"""Verify a run's snapshots, or describe shards and read all their rows. Exits with 1 on a fault."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.bert.config import read_config
from codistill.bert.older.checkpoint import checkpoint_files
from codistill.data.hdf5 import Limits
from codistill.data.shards import find_shards, shards_vocabulary
from codistill.data.survey import survey
from codistill.errors import InputError
from codistill.flags import option, parse
from codistill.recipes import find_preset
from codistill.training.models import limits_of
from codistill.training.snapshots.format import DamagedSnapshotError, Snapshot, is_partial
from codistill.training.snapshots.search import candidates


@dataclass(frozen=True)
class InspectOptions:
    path: Path = option("a run, a snapshot, or a folder, glob or zip of shards", positional=True)
    config_file: Path | None = option("also check that this model can take the shards", None)


def run(argv: Sequence[str]) -> None:
    options = parse(InspectOptions, argv, "codistill inspect", __doc__)
    path = options.path
    folders, older = candidates(path), checkpoint_files(path)
    for _, files in reversed(older):
        print(*files.values(), " from an older trainer, with no checksum")
    if not folders and (path / "run.json").exists() and not older:
        raise InputError(f"{path} holds no snapshots")
    sys.exit(int(_snapshots(folders) if folders or older else _shards(options)))


def _shards(options: InspectOptions) -> bool:
    splits = find_shards(str(options.path))
    vocabulary = shards_vocabulary(str(options.path))
    size = len(vocabulary) if vocabulary else None
    limits = Limits(size or 1 << 31, 1 << 31, 1 << 7)
    if options.config_file:
        config = find_preset(options.config_file, ".json", "--config_file")
        limits = limits_of(read_config(config, size))
    damaged = False
    for line, sound in survey(splits, limits):
        print(line, flush=True)
        damaged |= not sound
    return damaged


def _snapshots(folders: list[Path]) -> bool:
    damaged = False
    for folder in reversed(folders):
        try:
            print(f"{folder}  {_verified(Snapshot.open(folder))}")
        except DamagedSnapshotError as error:
            print(error)
            damaged |= not is_partial(folder)  # A partial one may be being written now.
    return damaged


def _verified(snapshot: Snapshot) -> str:
    if faults := list(filter(None, map(snapshot.fault, snapshot.files))):
        raise DamagedSnapshotError("\n".join(faults))
    at, size = snapshot.position, sum(file["bytes"] for file in snapshot.files.values())
    return (
        f"ok  step {at.step}  phase {at.phase}, {at.phase_step}/{snapshot.settings['max_steps']}  "
        f"{snapshot.num_teams} team(s)  {size / 1e6:,.1f} MB"
    )

"""List a run's snapshots and verify their checksums. Exits with 1 if any is damaged."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.errors import InputError
from codistill.flags import option, parse
from codistill.training.snapshots.format import MARKER, DamagedSnapshotError, Snapshot
from codistill.training.snapshots.search import candidates


@dataclass(frozen=True)
class InspectOptions:
    path: Path = option("a run's --output_dir, or one snapshot", positional=True)


def run(argv: Sequence[str]) -> None:
    path = parse(InspectOptions, argv, "codistill inspect", __doc__).path
    folders = candidates(path)
    if not folders:
        raise InputError(
            f"{path} holds no snapshots" if path.exists() else f"{path} does not exist"
        )
    damaged = False
    for folder in reversed(folders):
        try:
            print(f"{folder}  {_verified(Snapshot.open(folder))}")
        except DamagedSnapshotError as error:
            print(error)
            damaged |= (folder / MARKER).exists()  # A partial one may be being written now.
    sys.exit(int(damaged))


def _verified(snapshot: Snapshot) -> str:
    if faults := list(filter(None, map(snapshot.fault, snapshot.files))):
        raise DamagedSnapshotError("\n".join(faults))
    at, size = snapshot.position, sum(file["bytes"] for file in snapshot.files.values())
    return (
        f"ok  step {at.step}  phase {at.phase}, {at.phase_step}/{snapshot.settings['max_steps']}  "
        f"{snapshot.num_teams} team(s)  {size / 1e6:,.1f} MB"
    )

"""Choosing the model that a reader takes from a run, and saying which it is."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from codistill.checkpoint.best import Choice, best_first
from codistill.checkpoint.search import candidates, committed, faults
from codistill.checkpoint.snapshot import DamagedSnapshotError, Snapshot, is_partial
from codistill.errors import InputError, logger
from codistill.metrics.jsonl import metrics_files, rows_until


@dataclass(frozen=True)
class Pick:
    choice: Choice
    unfinished: str | None
    """How far the run has come, if it has further to go."""

    @property
    def team(self) -> int:
        """As the user counts, across jobs."""
        return self.choice.snapshot.settings.get("team_index") or self.choice.team

    @property
    def step(self) -> int:
        return self.choice.snapshot.position.step

    def __str__(self) -> str:
        loss = self.choice.eval_loss
        quality = "not evaluated" if loss is None else f"held-out loss {loss:.3f}"
        words = f"team {self.team}, step {self.step}, {quality}"
        return f"{words}; {self.unfinished}" if self.unfinished else words


def picks(
    path: Path, team: int | None = None, step: int | None = None, any_team: bool = False
) -> Iterator[Pick]:
    """The intact models of a run or a snapshot, best first. Damaged ones are reported."""
    snapshots, damage, intact = [], [], False
    for folder in candidates(path, step):
        try:
            snapshots.append(Snapshot.open(folder))
        except DamagedSnapshotError as error:
            logger.warning(f"{error}; passing over it")
            if not is_partial(folder):
                damage.append(str(error))
    if snapshots and step not in (None, held := snapshots[0].position.step):
        raise InputError(f"--step {step}: {path} is the snapshot of step {held}")
    choices = [each for each in best_first(snapshots) if _is_team(each, team, any_team)]
    if snapshots and not choices:
        own, teams = snapshots[0].settings.get("team_index"), snapshots[0].num_teams
        has = f"teams 0 to {teams - 1}" if own is None else f"only team {own}"
        raise InputError(f"--team {team}: {path} has {has}")
    for choice in choices:
        snapshot, needed = choice.snapshot, choice.snapshot.needed_files([choice.team], ["model"])
        if found := faults(snapshot, needed):
            logger.warning(f"{found[0]}; passing over it")
            damage.append(found[0])
        else:
            intact = True
            yield Pick(choice, unfinished(snapshot))
    if damage and not intact:
        raise InputError(f"{damage[0]}, and there is no whole snapshot to use instead")


def unfinished(snapshot: Snapshot) -> str | None:
    """A clause that says how far the snapshot's run has come, unless it has reached its end."""
    run = snapshot.run
    if snapshot.folder.parent.name == "snapshots":
        snapshot = next(committed(run), snapshot)
    at, target = snapshot.position, snapshot.options.get("target_mlm_accuracy")
    rows = (row for path in metrics_files(run).values() for row in rows_until(path, at.step))
    scores = (row.get("eval_mlm_accuracy") or 0 for row in rows if row.get("phase") == at.phase)
    if snapshot.finished or (target and any(score >= target for score in scores)):
        return None
    last = at.phase_start + snapshot.settings["max_steps"]
    return f"the run is unfinished, at step {at.step} of {last}"


def _is_team(choice: Choice, team: int | None, any_team: bool) -> bool:
    if team is None:
        return True
    if any_team:
        return choice.team == team % choice.snapshot.num_teams
    return team == (choice.snapshot.settings.get("team_index") or choice.team)

"""Which of a run's snapshots, and which of their teams, hold the best model."""

from collections.abc import Sequence
from typing import NamedTuple

from codistill.checkpoint.snapshot import Snapshot
from codistill.metrics.jsonl import metrics_path, rows_until

_DIVERGED = 1.25
"""From batch to batch, a healthy run's loss does not rise by this factor."""


class Choice(NamedTuple):
    snapshot: Snapshot
    team: int
    """It counts within the snapshot."""
    eval_loss: float | None


def best_first(snapshots: Sequence[Snapshot], team: int | None = None) -> list[Choice]:
    """Every team of every snapshot, or only `team`, in the order in which a reader should try them.

    `snapshots` come newest first. The latest phase leads. Within a phase, those that were evaluated
    on its latest held-out rows come by their loss, and the rest follow by age, with any that
    diverged at the end.
    """
    ranked = []
    for phase in sorted({each.position.phase for each in snapshots}, reverse=True):
        own = [each for each in snapshots if each.position.phase == phase]
        rows = next((each.eval_rows for each in own if each.eval_rows is not None), None)
        choices = []
        for snapshot in sorted(own, key=lambda each: has_diverged(each, own)):
            for index in range(snapshot.num_teams):
                loss = _eval_loss(snapshot, index) if snapshot.eval_rows == rows else None
                if team in (None, index):
                    choices.append(Choice(snapshot, index, loss))
        scored = [each for each in choices if each.eval_loss is not None]
        ranked += sorted(scored, key=lambda each: each.eval_loss or 0)
        ranked += [each for each in choices if each.eval_loss is None]
    return ranked


def has_diverged(snapshot: Snapshot, others: Sequence[Snapshot]) -> bool:
    """Whether a team's loss on its last batch is far above its loss earlier in the phase."""
    at = snapshot.position
    earlier = [o for o in others if o.position.phase == at.phase and o.position.step < at.step]
    pairs = (zip(snapshot.batch_losses, each.batch_losses, strict=False) for each in earlier)
    return any(now and then and now > _DIVERGED * then for pair in pairs for now, then in pair)


def _eval_loss(snapshot: Snapshot, team: int) -> float | None:
    if snapshot.eval_losses:
        return snapshot.eval_losses[team]
    # Version 1 of snapshots left the loss to the run's metrics.
    at, run = snapshot.position, snapshot.run
    rows = rows_until(metrics_path(run, snapshot.settings.get("team_index") or team), at.step)
    own = (row for row in rows if row["step"] == at.step and row.get("phase") == at.phase)
    return next((row["eval_mlm_loss"] for row in own if "eval_mlm_loss" in row), None)

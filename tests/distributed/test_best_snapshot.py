"""A run keeps its best snapshot by held-out loss, and the last one before a divergence."""

from functools import partial

import faults
import pytest
import torch
from harness import rows, snapshot

from codistill.checkpoint.best import best_first
from codistill.checkpoint.snapshot import Snapshot, snapshot_folders
from codistill.training.step import TrainModule

ONE = {"keep_n_most_recent_checkpoints": 1}
# The shards have stored masks, which a high rate soon learns by heart.
OVERFITS = {"optimizer": "adam", "learning_rate": 0.03, "max_steps": 120, "eval_steps": 10}
OVERFITS |= {"train_batch_size": 32, "log_freq": 50}


def stored(run):
    return [Snapshot.open(folder) for folder in snapshot_folders(run).values()]


def ruin(step, rank):
    """Leave the weights finite but useless after this step's update."""

    def patched(self, *arguments, inner=TrainModule.step):
        result = inner(self, *arguments)
        if self.codistiller._steps == step:
            with torch.no_grad():
                self.model.mlm.norm.weight.mul_(-100)
        return result

    TrainModule.step = patched


@pytest.mark.parametrize("teams", [1, 2])
@pytest.mark.first_case
def test_the_best_evaluation_is_kept_beside_the_newest(train, run, teams):
    train(teams, **OVERFITS, **ONE, num_teams=teams, num_steps_per_checkpoint=1000).succeeds()
    evaluations = [row for team in range(teams) for row in rows(run, team, "eval_mlm_loss")]
    lowest = min((row for row in evaluations if row["step"]), key=lambda row: row["eval_mlm_loss"])
    assert lowest["step"] < 120
    best = best_first(stored(run))[0]
    assert (best.snapshot.position.step, best.team) == (lowest["step"], lowest["team"])
    assert best.eval_loss == lowest["eval_mlm_loss"]
    flat = snapshot(run).flat_steps or ()
    assert set(snapshot_folders(run)) == {120, lowest["step"], *flat[-1:]}


@pytest.mark.slow
def test_the_best_outlives_a_kill_and_a_resume(train, run, tmp_path):
    train(**OVERFITS, **ONE, output_dir=tmp_path / "whole").succeeds()
    train(**OVERFITS, **ONE, hook=partial(faults.before_step, 105, 0, faults.die)).is_killed()
    train(**OVERFITS, **ONE).succeeds()
    ours, theirs = (best_first(stored(each))[0] for each in (run, tmp_path / "whole"))
    assert (ours.snapshot.position, ours.eval_loss) == (theirs.snapshot.position, theirs.eval_loss)


def test_losses_on_other_held_out_rows_are_not_compared(train, run):
    train(**OVERFITS, steps_this_run=100).succeeds()
    train(**OVERFITS, num_eval_examples=3).succeeds()
    assert best_first(stored(run))[0].snapshot.position.step > 100


@pytest.mark.parametrize("layout", [{}, {"fsdp": True}, {"tensor_parallel_size": 2}], ids=str)
def test_the_last_good_snapshot_survives_a_divergence(train, run, layout):
    options = ONE | {"max_steps": 20, "num_steps_per_checkpoint": 2, "steps_this_run": 6}
    options |= layout | {"eval_steps": 0, "learning_rate": 1e-3}
    train(1 + bool(layout), **options, hook=partial(ruin, 4)).succeeds()
    assert list(snapshot_folders(run)) == [6, 2]
    assert best_first(stored(run))[0].snapshot.position.step == 2


def test_a_healthy_run_keeps_no_more_than_it_was_told(train, run):
    options = {"max_steps": 20, "num_steps_per_checkpoint": 2, "steps_this_run": 6}
    train(**ONE, **options, eval_steps=0).succeeds()
    assert list(snapshot_folders(run)) == [6]

"""A run that is killed and resumed is, to the bit, the run that was not."""

from functools import cache, partial

import faults
import pytest
from harness import assert_same_run, rows, snapshot, start_training

from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, find_shards

MODES = {
    "none": (3, {}),
    "original": (2, {"online_distillation": "original", "optimizer": "adam"}),
    "logit": (2, {"online_distillation": "logit", "dynamic_masking": True, "num_workers": 2}),
    "threes": (6, {"online_distillation": "original", "gradient_accumulation_steps": 2}),
    "overlap": (4, {"online_distillation": "overlap", "swap_delay": 3, "diloco_steps": 5}),
    "sampled": (2, {"online_distillation": "logit", "logit_payload": "sampled"}),
    "sharded": (4, {"online_distillation": "overlap", "tensor_parallel_size": 2, "fsdp": True}),
    "fp16": (2, {"online_distillation": "original", "precision": "fp16"}),
}
SCHEDULE = {
    "max_steps": 12,
    "burnin_steps": 4,
    "distillation_steps": 3,
    "eval_steps": 5,
    "log_freq": 3,
}


@pytest.fixture(scope="module")
def job(base_options):
    def start(mode, run, **more):
        ranks, options = MODES[mode]
        options = base_options | SCHEDULE | options | {"num_steps_per_checkpoint": 2} | more
        return start_training(ranks, output_dir=run, **options)

    return start


@pytest.fixture(scope="module")
def uninterrupted(job, tmp_path_factory):
    @cache
    def result(mode):
        run = tmp_path_factory.mktemp(mode)
        job(mode, run, num_steps_per_checkpoint=100).succeeds()
        return run

    return result


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.first_case
def test_killed_in_burn_in_at_its_end_and_between_swaps(job, uninterrupted, run, mode):
    for step in (3, 5, 7, 12):
        job(mode, run, hook=partial(faults.before_step, step, 1, faults.die)).is_killed()
    assert "resuming from" in job(mode, run, seed=7).succeeds().output  # The snapshot's seed wins.
    assert_same_run(run, uninterrupted(mode))


@pytest.mark.parametrize("mode", ["original", "logit", "threes", "overlap"])
@pytest.mark.slow
def test_stopped_at_exactly_those_moments(job, uninterrupted, run, mode):
    for step in (1, 4, 5, 7):
        job(mode, run, steps_this_run=step).succeeds()
        assert snapshot(run).position.step == step
    job(mode, run).succeeds()
    assert_same_run(run, uninterrupted(mode))


@pytest.mark.parametrize(
    "fault",
    [
        partial(faults.in_save, 6, 0, faults.die),
        partial(faults.in_save, 6, 1, faults.die),
        partial(faults.die_before_commit, 6),
    ],
    ids=["team-0-half-written", "team-1-half-written", "no-marker"],
)
@pytest.mark.first_case
def test_killed_in_the_middle_of_a_save(job, uninterrupted, run, fault):
    job("original", run, hook=fault).is_killed()
    output = job("original", run).succeeds().output
    assert "step-00000006 is partial" in output and "resuming from" in output
    assert_same_run(run, uninterrupted("original"))


@pytest.mark.slow
def test_killed_before_the_first_snapshot(job, uninterrupted, run):
    job("logit", run, log_freq=1, hook=partial(faults.before_step, 2, 0, faults.die)).is_killed()
    assert rows(run)
    job("logit", run, learning_rate=1).is_refused("--learning_rate was 0.02, now 1.0")
    job("logit", run).succeeds()
    assert_same_run(run, uninterrupted("logit"))


@pytest.mark.slow
def test_stopped_at_an_epochs_end(job, tmp_path, assets):
    shards = find_shards(str(assets / "phase1")).training
    epoch = sum(block.size for block in Reader(shards, Limits(101, 48, 2)).in_order())
    options = {"train_batch_size": epoch, "max_steps": 3, "burnin_steps": 1}
    job("logit", tmp_path / "whole", **options).succeeds()
    for stop in (1, 2, 3):
        job("logit", tmp_path / "parts", steps_this_run=stop, **options).succeeds()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_a_snapshot_every_step_on_a_slow_disk(job, uninterrupted, run):
    job("logit", run, num_steps_per_checkpoint=1, hook=faults.slow_disk).succeeds()
    assert_same_run(run, uninterrupted("logit"))
    assert sorted(path.name[-2:] for path in (run / "snapshots").iterdir()) == ["10", "11", "12"]


@pytest.mark.parametrize("name", ["team.1.state.safetensors", "snapshot.json", "vocab.txt"])
@pytest.mark.first_case
def test_a_damaged_newest_snapshot_is_reported_and_kept(job, uninterrupted, run, name):
    job("original", run, steps_this_run=8).succeeds()
    path = snapshot(run).folder / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    output = job("original", run).succeeds().output
    assert "step-00000008 is damaged" in output
    assert f"resuming from {run}/snapshots/step-00000006" in output
    assert (run / "set-aside.1" / "snapshots" / "step-00000008" / name).read_bytes() == content
    assert_same_run(run, uninterrupted("original"))


def test_a_run_whose_snapshots_are_all_damaged_does_not_start_again(job, run):
    job("original", run, steps_this_run=2).succeeds()
    (snapshot(run).folder / "team.0.model.safetensors").unlink()
    job("original", run).is_refused("cannot read team.0.model", "no whole snapshot")
    assert (snapshot(run).folder / "team.1.model.safetensors").exists()


def test_a_full_disk_leaves_older_snapshots_whole(job, uninterrupted, run):
    full = job("original", run, hook=partial(faults.in_save, 6, 1, faults.disk_full))
    full.is_refused("No space left on device", "Earlier snapshots are whole")
    assert not any(map(snapshot(run, 4).fault, snapshot(run, 4).files))
    job("original", run).succeeds()
    assert_same_run(run, uninterrupted("original"))


@pytest.mark.slow
def test_resume_step_goes_back_once(job, uninterrupted, run):
    job("original", run, steps_this_run=8).succeeds()
    back = {"resume_from_checkpoint": True, "resume_step": 5}
    job("original", run, resume_step=3).is_refused("no snapshot of step 3; it has: 8, 6, 5")
    assert "from" in job("original", run, steps_this_run=7, **back).succeeds().output
    assert len(list(run.glob("set-aside.1/snapshots/*"))) == 2
    assert "snapshots/step-00000007\n" in job("original", run, **back).succeeds().output
    assert_same_run(run, uninterrupted("original"))


def test_a_finished_run_is_left_as_it_is(job, uninterrupted):
    run = uninterrupted("original")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "has reached step 12" in job("original", run).succeeds().output
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

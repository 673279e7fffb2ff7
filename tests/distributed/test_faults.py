"""Signals, stalls, deaths, NaNs and rival jobs."""

import json
import shutil
import signal
from functools import partial

import faults
import h5py
import pytest
from harness import assert_identical, assert_same_run, rows, snapshot, until, weights
from modes import SWAP
from samples import foreign_shard


def training(run):
    until(lambda: (run / "metrics.0.jsonl").exists() and rows(run))


@pytest.mark.parametrize(
    ("number", "victims", "options"),
    [
        (signal.SIGTERM, range(4), SWAP | {"num_workers": 1}),
        (signal.SIGUSR1, [3], {"online_distillation": "logit"}),
        (signal.SIGTERM, [1], SWAP | {"burnin_steps": 1000}),
    ],
    ids=["everyone-and-workers", "one-rank", "teams-apart"],
)
@pytest.mark.first_case
def test_a_signal_saves_at_one_step(train, run, tmp_path, number, victims, options):
    options = options | {"max_steps": 1000}
    job = train(4, hook=partial(faults.slow_steps, [0, 0, 0.1, 0.1]), **options)
    training(run)
    for rank in victims:
        job.signal(rank, number)
    job.is_stopped()
    step = snapshot(run).position.step
    assert step < 1000 and f"saving at step {step}" in job.output
    assert rows(run, 0)[-1]["step"] == rows(run, 1)[-1]["step"] == step
    for folder in (run, tmp_path / "whole"):
        train(4, output_dir=folder, steps_this_run=step + 2, **options).succeeds()
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.slow
def test_a_team_runs_ahead_of_a_stalled_one_but_not_for_ever(train, run):
    stall = partial(faults.before_step, 2, 1, faults.hang)
    job = train(
        2, hook=stall, num_teams=2, max_steps=10**6, num_steps_per_checkpoint=10**6, timeout=8
    )
    job.is_refused("rank(s) 0: waiting for the slowest team to catch up")
    assert len(rows(run, 0)) > 10 and len(rows(run, 1)) == 1


@pytest.mark.slow
def test_a_frozen_rank_ends_the_job_with_what_was_awaited(train):
    job = train(4, hook=partial(faults.before_step, 4, 3, faults.freeze), timeout=6, **SWAP)
    phrases = "--timeout 6 s", "rank(s) 3: dead or frozen", "its team's gradients", "in step 4"
    job.is_refused(*phrases, ranks=[0, 1, 2])


def test_a_dead_rank_ends_the_job(train):
    job = train(4, hook=partial(faults.before_step, 4, 3, faults.die), **SWAP)
    job.is_refused("lost its connection", "rank(s) 3: dead or frozen", ranks=[0, 1, 2])


@pytest.mark.parametrize("mode", ["original", "logit"])
def test_a_non_finite_step_is_skipped_and_stays_in_its_team(train, run, mode):
    options = {"online_distillation": mode, "distillation_steps": 1, "num_steps_per_checkpoint": 1}
    train(4, hook=partial(faults.poison, [5], 2), **options).succeeds()
    assert [rows(run, team)[-1]["skipped_steps"] for team in (0, 1)] == [0, 1]
    assert rows(run, 1)[4]["loss"] is None and rows(run, 0)[4]["loss"] > 0
    assert_identical(weights(run, 1, step=5), weights(run, 1, step=4))
    for team in (0, 1):
        saved = snapshot(run).read(team, "state") | weights(run, team)
        assert all(tensor.isfinite().all() for tensor in saved.values())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gradients_that_stay_non_finite_stop_the_job(train, precision):
    hook = partial(faults.poison, range(3, 1000), 1)
    job = train(2, hook=hook, precision=precision, max_steps=500, max_skipped_steps=8, **SWAP)
    job.is_refused("team 1's loss or gradients were not finite")


def test_weights_that_overflow_never_reach_a_snapshot(train, run):
    options = {"learning_rate": 3e38, "warmup_proportion": 0, "num_steps_per_checkpoint": 1}
    train(1, optimizer="adam", **options).is_refused("is not finite at step 1")
    assert not list(run.glob("snapshots/*/*"))


@pytest.mark.slow
def test_a_second_job_in_one_folder_is_refused(train, run):
    slow = {"hook": partial(faults.slow_steps, [0.1, 0.1]), "max_steps": 10_000}
    first = train(2, **slow)
    training(run)
    train(2, **slow).is_refused("another job is running")
    first.signal(0, signal.SIGTERM)
    first.is_stopped()
    assert [row["step"] for row in rows(run)] == list(range(1, snapshot(run).position.step + 1))


def test_ranks_with_different_options_are_told_so(train):
    hook = partial(faults.own_flags, {2: ["--learning_rate=0.5"]})
    train(3, hook=hook).is_refused("ranks 0 and 2", "--learning_rate is 0.02 and 0.5")


def test_rank_0s_seed_is_everyones(train, run, tmp_path):
    train(
        4,
        hook=partial(faults.own_flags, {n: [f"--seed={n}", f"--local_rank={n}"] for n in (1, 2)}),
        **SWAP,
    ).succeeds()
    train(4, output_dir=tmp_path / "same", **SWAP).succeeds()
    assert_same_run(run, tmp_path / "same")


@pytest.mark.slow
def test_a_frozen_store_ends_the_other_ranks(train):
    job = train(2, hook=partial(faults.before_step, 4, 0, faults.freeze), timeout=5, **SWAP)
    job.is_refused("store on rank 0's node does not answer", "--timeout 5 s", ranks=[1])


def test_a_killed_loader_worker_gives_one_line_on_every_rank(train):
    hook = partial(faults.before_step, 3, 1, faults.kill_workers)
    train(2, hook=hook, num_workers=1, max_steps=1000).is_refused("a worker process was killed")


def test_running_out_of_memory_names_the_flags_that_help(train):
    job = train(2, hook=partial(faults.before_step, 3, 1, faults.exhaust_memory))
    job.is_refused("out of memory", "--gradient_accumulation_steps")


@pytest.mark.parametrize("change", ["replaced", "cut", "removed"])
def test_a_shard_that_changes_under_the_job_is_named(train, run, assets, tmp_path, change):
    data = shutil.copytree(assets / "phase1", tmp_path / "data")
    job = train(2, input_file=data, max_steps=10**6)
    training(run)
    shard = data / "corpus_training_0.hdf5"
    if change == "removed":
        shard.unlink()
    else:
        other = (assets / "phase2" / shard.name).read_bytes()
        shard.write_bytes(other if change == "replaced" else other[:3000])
    job.is_refused(str(shard))


def test_a_teacher_that_is_rewritten_under_the_job_teaches_on(train, run, tmp_path):
    train(output_dir=tmp_path / "teacher", max_steps=1).succeeds()
    job = train(hook=partial(faults.slow_steps, [0.1]), teacher=tmp_path / "teacher", max_steps=20)
    training(run)
    (snapshot(tmp_path / "teacher").folder / "team.0.model.safetensors").write_bytes(b"")
    job.succeeds()


def test_every_rank_gives_the_same_refusal(train):
    train(3, num_teams=2).is_refused("3 rank(s) do not divide into 2 teams")


def test_a_fault_that_one_ranks_loader_meets_later_reaches_every_rank(train, tmp_path):
    with h5py.File(foreign_shard(tmp_path / "late_training.hdf5", 1030), "a") as shard:
        shard["input_ids"][1029, 2] = 40_000
    job = train(4, input_file=tmp_path, num_teams=2, num_workers=1, max_steps=10_000)
    job.is_refused("late_training.hdf5: row 1029 has token id 40000")


@pytest.mark.parametrize("name", ["metrics.0.jsonl", "run.json", "ckpt_100.pt.0"])
def test_another_programs_files_are_not_overwritten(train, run, name):
    run.mkdir()
    (run / name).write_text('{"theirs": 1}\n')
    train(2).is_refused(name, "use a new --output_dir")
    assert (run / name).read_text() == '{"theirs": 1}\n'


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(train, tmp_path):
    huge = {"hidden_size": 1 << 15, "num_attention_heads": 8, "num_hidden_layers": 64}
    (tmp_path / "model.json").write_text(json.dumps(huge))
    train(2, config_file=tmp_path / "model.json").is_refused("GiB, but this machine has", "--fsdp")

"""Resuming with something changed on purpose: the ranks, the teams, an option, or the phase."""

import json
import shutil
from functools import partial

import faults
import pytest
from conftest import CONFIGS, documents, prepare, write_documents
from harness import (
    assert_identical,
    assert_same_run,
    flags,
    rows,
    snapshot,
    start_training,
    weights,
)
from modes import SWAP, assert_close

from codistill.cli import main


@pytest.fixture(scope="module")
def phase1(base_options, tmp_path_factory):
    run = tmp_path_factory.mktemp("phase1")
    start_training(2, **base_options | SWAP, output_dir=run, num_steps_per_checkpoint=2).succeeds()
    return run


@pytest.fixture
def resumed(phase1, run, train):
    """Start jobs in a copy of the finished phase 1."""
    shutil.copytree(phase1, run)
    return lambda ranks=2, **options: train(ranks, **SWAP | options)


@pytest.fixture
def phase2(assets):
    data = assets / "phase2"
    return {"phase2": True, "input_file": data, "train_batch_size": 4, "max_steps": 5}


@pytest.mark.slow
def test_another_number_of_ranks_keeps_the_sample_order(train, tmp_path, run, assets):
    options = SWAP | {"config_file": assets / "exact.json", "dynamic_masking": True}
    train(2, output_dir=tmp_path / "whole", **options).succeeds()
    for ranks, stop in [(4, 2), (6, 4), (2, 6)]:
        train(ranks, steps_this_run=stop, **options).succeeds()
    for team in (0, 1):
        assert_close(weights(run, team), weights(tmp_path / "whole", team))


def test_teams_start_from_a_shared_burn_in(train, tmp_path, run):
    shared = tmp_path / "shared"
    train(1, output_dir=shared, steps_this_run=3).succeeds()
    fork = {"resume_from": shared, "num_teams": 3, "online_distillation": "original"}
    train(3, steps_this_run=4, burnin_steps=3, **fork).succeeds()
    assert f"resuming from {run}" in train(3, burnin_steps=3, **fork).succeeds().output
    assert [row["step"] for row in rows(run, 2)] == [4, 5, 6]
    peers = snapshot(run).read(2, "state")
    assert_identical(peers["codistiller.peer.1.words.weight"], weights(shared)["words.weight"])
    assert len({weights(run, team)["words.weight"].sum().item() for team in range(3)}) == 3
    assert snapshot(shared).position.step == 3


def test_starting_from_another_run_overwrites_nothing(train, run, phase1):
    run.mkdir()
    (run / "metrics.1.jsonl").write_text("theirs")
    train(2, resume_from=phase1, **SWAP).is_refused("metrics.1.jsonl belongs to another run")


def test_one_team_is_restored_from_anothers_part(resumed, run):
    (snapshot(run).folder / "team.0.model.safetensors").write_text("lost")
    longer = {"max_steps": 7, "learning_rate": 0, "allow_changes": "max_steps,learning_rate"}
    assert "as saved teams 1,1" in resumed(resume_teams="1,1", **longer).succeeds().output
    for team in (0, 1):
        assert_identical(weights(run, team), weights(run, 1, step=6))


def test_changed_options_are_named_and_refused(phase1, base_options, assets, tmp_path, refused):
    def refusal(**changed):
        return refused(
            "train", "--dry_run", *flags(**base_options | SWAP | changed, output_dir=phase1)
        )

    message = refusal(train_batch_size=24, input_file=assets / "phase2")
    assert "--train_batch_size was 12, now 24" in message and "--input_file) differs" in message
    assert message.endswith("--allow_changes data,train_batch_size")
    assert "--resume_teams 0,1,0" in refusal(num_teams=3)
    assert "must list 2 saved team(s)" in refusal(resume_teams="0,2")
    (wide := tmp_path / "wide.json").write_text(
        json.dumps(CONFIGS["classic"] | {"hidden_size": 32})
    )
    assert "hidden_size was 16, now 32" in refusal(config_file=wide)
    assert "does not fit the config" in refusal(config_file=wide, allow_changes="all")
    text = write_documents(tmp_path / "text.txt", documents(14, seed=1))
    other = prepare(text, output_dir=tmp_path / "other", vocab_size=101, max_seq_length=24)
    assert "another vocabulary" in refusal(input_file=other, allow_changes="all")


def test_moved_data_and_harmless_options_need_no_permission(resumed, run, assets, tmp_path):
    moved = shutil.copytree(assets / "phase1", tmp_path / "moved")
    harmless = {"log_freq": 2, "gradient_accumulation_steps": 2, "checkpoint_activations": True}
    resumed(input_file=moved, max_steps=8, allow_changes="max_steps", **harmless).succeeds()
    assert snapshot(run).position.samples == 8 * 12


def test_phase_2_keeps_the_moments_and_restarts_the_schedule(resumed, run, phase2, phase1):
    resumed(**phase2, phase1_end_step=6, steps_this_run=1).succeeds()
    for team in (0, 1):  # The first rate is zero, so only the moments have moved on.
        assert_identical(weights(run, team), weights(phase1, team))
        before, after = (snapshot(each).read(team, "state") for each in (phase1, run))
        assert after["optimizer.step"] == 7
        name = "optimizer.exp_avg_sq.words.weight"
        assert (after[name] >= 0.998 * before[name]).all()
    resumed(**phase2, phase1_end_step=6, num_steps_per_checkpoint=1).succeeds()
    table = rows(run)
    assert [(row["step"], row["phase"]) for row in table] == [
        (n, 1 + (n > 6)) for n in range(1, 12)
    ]
    rates = [0] + [0.02 * (1 - n / 5) ** 0.5 for n in range(1, 5)]
    assert [row["learning_rate"] for row in table[6:]] == pytest.approx(rates)
    assert all(row["distillation_loss"] > 0 for row in table[6:])
    positions = [weights(each)["positions.weight"] for each in (phase1, run)]
    assert positions[1].shape == (48, 16) and (positions[1] - positions[0])[30:].abs().max() > 1e-3
    kept = sorted(int(path.name[-2:]) for path in (run / "snapshots").iterdir())
    assert kept == [6, 9, 10, 11]
    assert "phase 1 has reached step 6" in resumed().succeeds().output
    assert rows(run) == table


@pytest.mark.slow
def test_phase_2_resumes_exactly_through_a_second_burn_in(resumed, run, tmp_path, phase1, phase2):
    options = phase2 | {"burnin_steps": 8, "num_steps_per_checkpoint": 2}
    resumed(output_dir=shutil.copytree(phase1, tmp_path / "whole"), **options).succeeds()
    for step in (8, 10):
        resumed(hook=partial(faults.before_step, step, 0, faults.die), **options).is_killed()
    resumed(**options).succeeds()
    assert_same_run(run, tmp_path / "whole")
    assert [row["distillation_loss"] > 0 for row in rows(run)[6:]] == [False] * 2 + [True] * 3


@pytest.mark.slow
def test_a_wrong_end_of_phase_1_is_caught(resumed, run, phase2):
    for claimed in (4, 7038):
        resumed(**phase2, phase1_end_step=claimed).is_refused("phase 1 reached step 6")
    resumed(**phase2, resume_step=4).is_refused("phase 1 stopped at step 4 of 6")
    resumed(**phase2, optimizer="adam").is_refused("--optimizer was lamb, now adam")
    resumed(**phase2, steps_this_run=2).succeeds()
    resumed(**phase2, phase1_end_step=8).is_refused("phase 1 reached step 6")


def test_inspect_verifies_and_other_commands_take_any_snapshot(resumed, run, assets, capsys):
    def output(*argv):
        try:
            main(list(map(str, argv)))
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    code, listing = output("inspect", run)
    assert code == 0 and listing.count(" ok ") == 3 and "step 4  phase 1, 4/6  2 team(s)" in listing
    evaluate = "evaluate", "--input_file", assets / "phase1"
    older = output(*evaluate, run, "--step", 4)
    assert older == output(*evaluate, snapshot(run, 4).folder) != output(*evaluate, run)
    output("export", snapshot(run, 4).folder, "--output_dir", run / "model")
    assert output(*evaluate, run / "model") == older

    (snapshot(run).folder / "team.0.model.safetensors").write_text("lost")
    code, listing = output("inspect", run)
    assert code == 1 and "team.0.model.safetensors fails its checksum" in listing
    assert output(*evaluate, run, "--team", 0) == output(*evaluate, run, "--team", 0, "--step", 4)

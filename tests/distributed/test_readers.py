"""Whatever reads a run takes its best team and step, and says which."""

import json
import shutil

import pytest
from harness import assert_identical, rows, snapshot, start_training, weights

from codistill.checkpoint.loading import open_model
from codistill.checkpoint.snapshot import Snapshot, snapshot_folders
from codistill.cli import main

STILL = {"learning_rate": 0, "max_steps": 2}


def exported(source, folder, capsys, *flags):
    main(["export", str(source), "--output_dir", str(folder), *flags])
    return "".join(capsys.readouterr())


def set_losses(run, losses):
    for step, folder in snapshot_folders(run).items():
        old = Snapshot.open(folder)
        Snapshot(**vars(old) | {"eval_losses": losses[step]}).commit()


@pytest.fixture(scope="module")
def trained(base_options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers") / "run"
    options = {"num_teams": 2, "eval_steps": 2, "num_steps_per_checkpoint": 2, "output_dir": folder}
    start_training(2, **base_options | options, keep_n_most_recent_checkpoints=3).succeeds()
    set_losses(folder, {2: [4.4, 4.3], 4: [4.2, 3.5], 6: [4.0, 4.1]})
    return folder


@pytest.fixture
def source(trained, tmp_path):
    """A finished run whose best model is team 1's at step 4."""
    return shutil.copytree(trained, tmp_path / "source")


@pytest.mark.parametrize(
    ("flags", "team", "step"),
    [([], 1, 4), (["--team=0"], 0, 6), (["--step=2"], 1, 2), (["--team=0", "--step=4"], 0, 4)],
)
def test_export_takes_the_best_that_the_flags_leave(source, capsys, tmp_path, flags, team, step):
    said = exported(source, tmp_path / "model", capsys, *flags)
    assert f"team {team}, step {step}, held-out loss" in said and "unfinished" not in said
    assert_identical(dict(open_model(str(tmp_path / "model")).weights), weights(source, team, step))


def test_a_damaged_best_gives_way_to_the_next(source):
    (snapshot(source, 4).folder / "team.1.model.safetensors").write_bytes(b"")
    pick = open_model(str(source)).pick
    assert (pick.team, pick.step) == (0, 6)


def test_an_unfinished_run_is_called_so(source, printed, tmp_path, capsys):
    shutil.rmtree(snapshot(source, 6).folder)
    said = exported(source, tmp_path / "model", capsys)
    assert "held-out loss 3.500; the run is unfinished, at step 4 of 6" in said
    with pytest.raises(SystemExit, match="0"):
        printed("inspect", source)
    assert "best: team 1, step 4, held-out loss 3.500; the run is unf" in capsys.readouterr().out


def test_a_run_that_reached_its_target_is_finished(train, run):
    train(max_steps=60, eval_steps=2, target_mlm_accuracy=1e-6).succeeds()
    assert rows(run)[-1]["step"] < 60 and not open_model(str(run)).pick.unfinished


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({}, [(1, 4)]),
        ({"num_teams": 2}, [(0, 6), (1, 4)]),
        ({"num_teams": 2, "diloco_steps": 2}, [(1, 4), (1, 4)]),
    ],
)
def test_a_new_run_starts_from_the_best(source, train, run, options, starts):
    job = train(len(starts), init_checkpoint=source, config_file=None, **STILL, **options)
    for team, (saved, step) in enumerate(starts):
        assert f"(team {saved}, step {step}, " in job.succeeds().output
        assert_identical(weights(run, team), weights(source, saved, step))


def test_a_resumed_job_keeps_its_teacher(source, train, run, tmp_path):
    assert "(team 1, step 4, " in train(teacher=source, steps_this_run=3).succeeds().output
    train(teacher=source, output_dir=tmp_path / "whole").succeeds()
    set_losses(source, {2: [4.4, 4.3], 4: [4.2, 3.5], 6: [3.0, 4.1]})
    assert "(team 1, step 4, " in train(teacher=source).succeeds().output
    assert_identical(weights(run), weights(tmp_path / "whole"))


def test_a_resumed_cache_keeps_its_teacher(source, printed, assets, tmp_path):
    command = (
        "cache-teacher",
        source,
        "--input_file",
        assets / "phase1",
        "--output_dir",
        tmp_path / "cache",
    )
    printed(*command)
    set_losses(source, {2: [4.4, 4.3], 4: [4.2, 3.5], 6: [3.0, 4.1]})
    assert "cached" in printed(*command)
    assert json.loads((tmp_path / "cache/cache.json").read_text())["origin"].endswith("00004")

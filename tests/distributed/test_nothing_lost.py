"""Nothing that a user may want is deleted or overwritten, and nothing half-written is left."""

import errno
import json
import math
import os
import resource
import shutil
import signal
import time
from functools import partial

import faults
import pytest
from conftest import documents, prepare, write_documents
from harness import Ranks, flags, rows, snapshot, until

from codistill.cli import main
from codistill.data.prepare import examples


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps(run):
    return sorted(int(path.parent.name[5:]) for path in run.glob("snapshots/*/snapshot.json"))


def test_snapshots_without_their_markers_stop_the_job(train, run):
    train(steps_this_run=4, num_steps_per_checkpoint=2).succeeds()
    for marker in run.glob("snapshots/*/snapshot.json"):
        marker.unlink()
    before = contents(run)
    train().is_refused("step-00000004 is damaged: it has no snapshot.json", "no whole snapshot")
    assert contents(run) == before


def test_one_without_its_marker_is_set_aside(train, run):
    train(steps_this_run=4, num_steps_per_checkpoint=2).succeeds()
    (snapshot(run).folder / "snapshot.json").unlink()
    assert "step-00000002\n" in train().succeeds().output
    assert (run / "set-aside.1/snapshots/step-00000004/team.0.model.safetensors").exists()


def test_a_job_killed_before_its_first_marker_starts_again_and_keeps_its_metrics(train, run):
    train(hook=partial(faults.die_before_commit, 6)).is_killed()
    train().succeeds()
    assert len(rows(run)) == len(rows(run / "set-aside.1")) == 6


def test_pruning_spares_the_users_own_files_and_copies(train, run):
    options = {"num_steps_per_checkpoint": 1, "keep_n_most_recent_checkpoints": 1}
    train(steps_this_run=2, **options).succeeds()
    folder = snapshot(run).folder
    before = contents(copy := shutil.copytree(folder, folder.with_name("step-2")))
    renamed = shutil.copytree(folder, folder.with_name("step-00000001"))
    mine = ["notes.txt", "team.0.mine.model.safetensors", ".draft.partial"]
    for name in mine:
        (folder / name).write_text("mine")
    for stop in (4, 6):
        train(steps_this_run=stop, **options).succeeds()
    assert sorted(os.listdir(folder)) == sorted(mine) and contents(copy) == before
    assert len(contents(renamed)) == len(before)


def test_a_later_snapshot_behind_a_link_is_not_written_through(train, run, tmp_path):
    train(num_steps_per_checkpoint=2).succeeds()
    link = snapshot(run).folder
    link.symlink_to(kept := link.rename(tmp_path / "kept"))
    before = contents(kept)
    train(resume_step=4, learning_rate=0.1, allow_changes="all").succeeds()
    assert contents(kept) == before and not link.is_symlink()


@pytest.mark.parametrize(("every", "keep"), [(5, 1), (1, 2)])
@pytest.mark.first_case
def test_the_last_snapshot_with_a_finite_loss_survives(train, run, assets, printed, every, keep):
    options = {"optimizer": "adam", "max_steps": 100, "warmup_proportion": 0}
    options |= {"num_steps_per_checkpoint": every, "keep_n_most_recent_checkpoints": keep}
    train(steps_this_run=10, **options).succeeds()
    train(learning_rate=1e12, allow_changes="all", **options).is_refused("--resume_step")
    assert steps(run)[0] == 10 and len(steps(run)) == keep + 1
    evaluate = partial(printed, "evaluate", run, "--input_file", assets / "phase1")
    assert math.isfinite(json.loads(evaluate("--step", 10))["eval_mlm_loss"])
    assert evaluate() == evaluate("--step", 10)


@pytest.mark.slow
def test_logs_that_are_moved_away_stop_nothing(train, run, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    job = train(hook=partial(faults.slow_steps, [0.1]), max_steps=30, json_summary=logs / "a.json")
    until((logs / "a.json").exists)
    (run / "metrics.0.jsonl").rename(logs / "metrics.0.jsonl")
    moved = logs.rename(tmp_path / "moved")
    job.succeeds()
    assert snapshot(run).finished and len(rows(moved)) == 30


def command(rank, hook, argv):
    hook()
    main(list(map(str, argv)))


def stall():
    examples._tokenise = lambda *_: time.sleep(1000)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_another_prepare_is_refused_and_a_stopped_one_leaves_nothing(
    tmp_path, assets, refused, number
):
    argv = ["prepare", assets / "text.txt", *flags(output_dir=tmp_path, vocab_size=101)]
    first = Ranks(1, command, stall, argv)
    until(lambda: any(path.stat().st_size for path in tmp_path.rglob(".passages")))
    assert f"another job is writing {tmp_path}" in refused(*argv, "--seed=1")
    first.signal(0, number)
    first.wait()
    assert bool(os.listdir(tmp_path)) == (number == signal.SIGKILL)
    main(list(map(str, argv)))
    assert (tmp_path / "vocab.txt").exists() and not list(tmp_path.glob(".*"))


def limit_files(size):
    """Writes past this size fail in the operating system, as they do on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("name", ["prepare", "export", "cache-teacher", "sample-text"])
@pytest.mark.first_case
def test_a_write_that_fails_gives_one_line_and_no_partial_file(name, train, run, assets, tmp_path):
    output = tmp_path / "output"
    argv = {
        "prepare": [assets / "text.txt", *flags(output_dir=output, vocab_size=101)],
        "export": [run, f"--output_dir={output}"],
        "cache-teacher": [run, *flags(output_dir=output, input_file=assets / "phase1")],
        "sample-text": [output / "text.txt"],
    }[name]
    if run in argv:
        train(max_steps=1).succeeds()
    job = Ranks(1, command, partial(limit_files, 6000), [name, *argv])
    assert job.wait()[0] in (1, 2)
    *notes, line = job.output.splitlines()
    assert len(notes) <= (run in argv)  # It says which snapshot it takes.
    assert str(output) in line and "File too large" in line
    kept = {".lock", "cache.json", "vocab.txt", "tokenizer_config.json"}
    assert set(os.listdir(output)) == (kept if name == "cache-teacher" else set())


def test_a_mount_that_refuses_fsync_is_accepted(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    text = write_documents(tmp_path / "a.txt", documents(4))
    assert (prepare(text, output_dir=tmp_path / "data", vocab_size=101) / "vocab.txt").exists()


def test_a_folder_whose_name_is_not_utf8_resumes_and_exports(train, tmp_path, assets):
    run = tmp_path / os.fsdecode(b"caf\xe9")
    train(output_dir=run, steps_this_run=2).succeeds()
    assert "resuming from" in train(output_dir=run).succeeds().output
    for argv in (
        ["export", run, f"--output_dir={run / 'model'}"],
        ["evaluate", run / "model", f"--input_file={assets / 'phase1'}"],
    ):
        Ranks(1, command, int, argv).succeeds()


def test_a_new_run_leaves_another_programs_run_file(train, run):
    run.mkdir()
    (run / "run.json").write_text('{"settings": {"theme": "dark"}}')
    train().is_refused("run.json belongs to another run")
    assert "dark" in (run / "run.json").read_text()


def test_compare_leaves_another_programs_file(refused, base_options, tmp_path):
    (tmp_path / "comparison.json").write_text('{"theirs": 1}')
    assert "is not what" in refused("compare", *flags(**base_options, output_dir=tmp_path))
    assert (tmp_path / "comparison.json").read_text() == '{"theirs": 1}'

"""Runs at URLs, on a real S3 server. A new --cache_dir is a machine with an empty disk."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from conftest import prepare
from harness import (
    assert_identical,
    assert_same_run,
    rows,
    start_training,
    until,
    weights,
)
from safetensors.torch import load_file

import codistill
from codistill.checkpoint import mirror
from codistill.checkpoint.best import best_first
from codistill.checkpoint.cleanup import own_snapshots
from codistill.checkpoint.loading import open_model
from codistill.storage.cache import cache_folder
from codistill.storage.claim import Claim
from codistill.storage.hub import locate
from codistill.storage.store import Store
from codistill.storage.urls import location

TEAMS = {"online_distillation": "weights", "burnin_steps": 2, "distillation_steps": 2}


@pytest.fixture
def url(s3):
    return s3.url()


@pytest.fixture
def train(base_options, url, tmp_path):
    def start(ranks=1, machine="first", **options):
        if not (tmp_path / machine).exists():  # This only spares each machine the compilation.
            (built := cache_folder() / "kernels").mkdir(exist_ok=True)
            shutil.copytree(built, tmp_path / machine / "kernels")
        place = {"output_dir": url, "cache_dir": tmp_path / machine, "num_steps_per_checkpoint": 2}
        return start_training(ranks, **base_options | place | options)

    return start


@pytest.fixture(scope="module")
def expected(base_options, tmp_path_factory):
    """The same run on a disk."""
    folder = tmp_path_factory.mktemp("expected")
    start_training(1, **base_options, output_dir=folder, num_steps_per_checkpoint=2).succeeds()
    return folder


@pytest.fixture(scope="module")
def finished(s3, base_options, assets):
    """A run whose shards are in the store too, read by a worker. Tests must not change it."""
    options = {"input_file": s3.upload(assets / "phase1"), "num_workers": 1}
    options |= {"output_dir": (url := s3.url()), "num_steps_per_checkpoint": 2}
    job = start_training(1, **base_options | options, keep_n_most_recent_checkpoints=2).succeeds()
    return url, job.output


def steps(s3, url):
    names = (Path(name) for name in s3.names(url) if name.endswith("/snapshot.json"))
    return [int(name.parent.name.removeprefix("step-")) for name in names if len(name.parts) == 3]


def dies_uploading(name, rank):
    """Earlier snapshots have arrived by then, because each waits for the one before."""
    from codistill.checkpoint.writer import SnapshotWriter

    usual_write, usual_save = Claim.write, SnapshotWriter.save

    def write(self, files):
        if any(name in each for each in files):
            os.killpg(0, signal.SIGKILL)
        usual_write(self, files)

    def save(self, *arguments):
        self.wait()
        until(lambda: not any(self.run.glob("snapshots/*/team.*")))
        usual_save(self, *arguments)

    Claim.write, SnapshotWriter.save = write, save


def pauses(step, gate, rank):
    """Hold a step until `gate` has been removed."""
    from codistill.training.loop import Trainer

    usual = Trainer._step

    def held(self, *arguments):
        if self.state.step + 1 == step:
            gate.touch()
            until(lambda: not gate.exists())
        usual(self, *arguments)

    Trainer._step, mirror._RETRY_SECONDS = held, 0.1
    os.environ["AWS_MAX_ATTEMPTS"] = "1"


def hangs_uploading(words, gate, rank):
    """Hold the first upload with `words` in its name or its bytes, until `gate` is removed."""
    usual = Store.write

    def write(self, name, content):
        if words in str(content):
            Store.write = usual
            content = content.read_bytes() if isinstance(content, Path) else content
            gate.touch()
            until(lambda: not gate.exists())
        usual(self, name, content)

    Store.write = write


def on_its_own_disk(folder, rank):
    (folder / str(rank)).mkdir(parents=True)
    os.chdir(folder / str(rank))


def test_a_run_in_a_store_equals_one_on_a_disk(s3, finished, expected, tmp_path):
    url, output = finished
    assert f"saved {url}/snapshots/step-00000006" in output
    assert steps(s3, url) == [4, 6]
    assert not [name for name in s3.names(url) if "step-00000002" in name or "/." in name]
    assert_same_run(s3.download(url, tmp_path), expected)


def test_credentials_reach_no_log_and_no_file(s3, finished, tmp_path):
    url, output = finished
    folders = s3.download(url, tmp_path), Path(os.environ["CODISTILL_CACHE"])
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert json.loads((tmp_path / "run.json").read_text())["options"]["output_dir"] == url
    for content in (output.encode(), *map(Path.read_bytes, files)):
        assert s3.key.encode() not in content and s3.secret.encode() not in content


def test_wrong_credentials_are_refused_on_every_rank_and_not_shown(s3, train, url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    job = train(2).is_refused(url)
    assert "mistyped" not in job.output and s3.key not in job.output


@pytest.mark.parametrize("flag", ["input_file", "init_checkpoint", "output_dir", "eval_dir"])
def test_credentials_in_a_url_are_refused_by_every_flag(refused, flag):
    first = "shards," * (flag == "input_file")
    message = refused("train", f"--{flag}={first}s3://KEY:hush@bucket/run")
    assert f"--{flag}: must not hold a password" in message and "hush" not in message


def test_a_missing_bucket_is_named_and_not_made(s3, train):
    train(output_dir="s3://absent/run").is_refused("s3://absent/run: No such file or bucket")
    assert [each["Name"] for each in s3.client().list_buckets()["Buckets"]] == [s3.bucket]


@pytest.mark.slow
def test_a_kill_in_mid_upload_resumes_from_the_snapshot_before(s3, train, url, expected, tmp_path):
    train(hook=partial(dies_uploading, "step-00000004/team.0.state")).is_killed()
    assert steps(s3, url) == [2]
    assert "snapshots/step-00000004/team.0.model.safetensors" in s3.names(url)
    job = train(machine="second").succeeds()
    assert f"resuming from {url}/snapshots/step-00000002" in job.output
    assert_same_run(s3.download(url, tmp_path / "copy"), expected)
    assert not any((tmp_path / "second").rglob("*.safetensors"))

    # The first machine's unsent snapshot is out of date, and must not be sent now.
    before = s3.names(url)
    assert "has reached step 6" in train().succeeds().output
    assert s3.names(url) == before


@pytest.mark.slow
def test_the_same_machine_sends_what_a_killed_job_left(s3, train, url, expected, tmp_path):
    train(hook=partial(dies_uploading, "step-00000004/team.0.state")).is_killed()
    assert f"resuming from {url}/snapshots/step-00000004" in train().succeeds().output
    assert_same_run(s3.download(url, tmp_path / "copy"), expected)


@pytest.mark.slow
def test_training_goes_on_through_an_outage(s3, train, url, expected, tmp_path):
    gate = tmp_path / "gate"
    job = train(hook=partial(pauses, 2, gate), keep_n_most_recent_checkpoints=1)
    until(gate.exists)
    s3.stop()
    try:
        gate.unlink()
        (working,) = (tmp_path / "first" / "runs").iterdir()
        until(lambda: [p.name for p in working.glob("snapshots/*")] == ["step-00000006"])
        until(lambda: "cannot upload" in job.output)
        assert len(rows(working)) == 6
    finally:
        s3.start()
    assert job.succeeds().output.count("cannot upload") == 1
    assert steps(s3, url) == [6]
    assert_same_run(s3.download(url, tmp_path / "copy"), expected)


@pytest.mark.slow
def test_a_store_that_hangs_does_not_fill_the_disk(s3, train, url, tmp_path):
    gate = tmp_path / "gate"
    options = {"num_steps_per_checkpoint": 1, "keep_n_most_recent_checkpoints": 1}
    job = train(hook=partial(pauses, 6, gate), first_checkpoint_step=5, max_steps=12, **options)
    until(gate.exists)
    until(lambda: steps(s3, url) == [5])
    s3.process.send_signal(signal.SIGSTOP)
    try:
        gate.unlink()
        (working,) = (tmp_path / "first" / "runs").iterdir()
        until(lambda: [p.name for p in working.glob("snapshots/*")] == ["step-00000012"])
        assert "cannot upload" not in job.output  # The first request has yet to give up.
    finally:
        s3.process.send_signal(signal.SIGCONT)
    job.succeeds()
    assert steps(s3, url) == [12]


@pytest.mark.slow
def test_nodes_need_no_shared_disk(s3, train, url, tmp_path):
    train(2, output_dir=tmp_path / "expected", **TEAMS).succeeds()
    for attempt, stop in (("a", 4), ("b", -1)):
        hook = partial(on_its_own_disk, tmp_path / attempt)
        train(2, cache_dir="cache", hook=hook, steps_this_run=stop, **TEAMS).succeeds()
    assert len(list(tmp_path.glob("b/*/cache/runs/*/metrics.1.jsonl"))) == 2
    assert_same_run(s3.download(url, tmp_path / "copy"), tmp_path / "expected")


@pytest.mark.slow
def test_nodes_with_no_shared_disk_each_prepare_the_text(s3, train, url, assets, tmp_path):
    options = TEAMS | {"input_file": None, "text": assets / "text.txt"}
    train(2, output_dir=tmp_path / "expected", **options).succeeds()
    for attempt, stop in (("a", 4), ("b", -1)):
        hook = partial(on_its_own_disk, tmp_path / attempt)
        train(2, cache_dir="cache", hook=hook, steps_this_run=stop, **options).succeeds()
    assert len(list(tmp_path.glob("b/*/cache/runs/*/shards"))) == 2
    assert_same_run(s3.download(url, tmp_path / "copy"), tmp_path / "expected")


@pytest.mark.slow
def test_a_later_job_takes_the_run_over(s3, train, url, expected, tmp_path):
    gate = tmp_path / "gate"
    first = train(hook=partial(pauses, 2, gate))
    until(gate.exists)
    train(machine="second").succeeds()
    before = s3.names(url)
    gate.unlink()
    first.is_refused(f"another job has started in {url}")
    assert s3.names(url) == before
    assert_same_run(s3.download(url, tmp_path / "copy"), expected)


@pytest.mark.parametrize("words", ["team.0.model.safetensors", "snapshot.json", '"mlm_loss"'])
@pytest.mark.slow
def test_an_upload_that_outlasts_the_next_job_changes_nothing(s3, train, url, tmp_path, words):
    gate, options = tmp_path / "gate", {"max_steps": 2, "allow_changes": "all"}
    first = train(hook=partial(hangs_uploading, words, gate), **options)
    until(gate.exists)
    train(machine="second", seed=7, **options).succeeds()
    before = s3.names(url)
    gate.unlink()
    first.is_refused(f"another job has started in {url}")
    assert s3.names(url) == before


@pytest.mark.slow
def test_the_best_snapshot_stays_when_another_machine_resumes(s3, train, url, tmp_path):
    # The shards have stored masks, which a high rate soon learns by heart.
    options = {"optimizer": "adam", "learning_rate": 0.03, "max_steps": 120, "eval_steps": 10}
    options |= {"train_batch_size": 32, "log_freq": 50, "keep_n_most_recent_checkpoints": 1}
    options |= {"num_steps_per_checkpoint": 10}
    train(output_dir=tmp_path / "expected", **options).succeeds()
    train(steps_this_run=100, **options).wait()
    train(machine="second", **options).succeeds()
    expected = own_snapshots(tmp_path / "expected")
    assert steps(s3, url) == sorted(each.position.step for each in expected)
    best, stored = (best_first(each)[0] for each in (expected, own_snapshots(locate(url))))
    assert stored.snapshot.position.step == best.snapshot.position.step < 100
    assert_identical(open_model(url).weights, best.snapshot.read(0, "model"))


def test_the_users_own_job_file_is_not_overwritten(s3, train, url):
    Store(location(url)).write("job.json", b'{"queue": "gpu"}')
    before = s3.names(url)
    train().is_refused(f"{url}/job.json is not a run's")
    assert s3.names(url) == before


@pytest.mark.slow
def test_a_damaged_snapshot_is_set_aside(s3, train, expected, tmp_path):
    damaged = shutil.copytree(expected, tmp_path / "damaged")
    part = "snapshots/step-00000006/team.0.model.safetensors"
    (damaged / part).write_bytes(b"damaged")
    (damaged / "notes.txt").write_text("mine")
    url = s3.upload(damaged)
    train(output_dir=url, learning_rate=0.5).is_refused(f"{url}/snapshots/step-00000004 belongs")
    assert f"{url}/snapshots/step-00000006 is damaged" in train(output_dir=url).succeeds().output
    copy = s3.download(url, tmp_path / "copy")
    assert (copy / "set-aside.1" / part).read_bytes() == b"damaged"
    assert (copy / "notes.txt").read_text() == "mine"
    assert_same_run(copy, expected)


@pytest.mark.slow
def test_commands_read_a_run_in_a_store(s3, finished, expected, assets, printed, refused, tmp_path):
    url, shards, model = finished[0], s3.upload(assets / "phase1"), s3.url()
    assert f"exported {url}/snapshots/step-00000006" in printed(
        "export", url, "--output_dir", model
    )
    printed("export", expected, "--output_dir", tmp_path / "local")
    folders = s3.download(model, tmp_path / "copy"), tmp_path / "local"
    assert_identical(*(load_file(folder / "model.safetensors") for folder in folders))
    assert f"{model} is not empty" in refused("export", url, "--output_dir", model)

    results = printed("evaluate", expected, "--input_file", assets / "phase1")
    for source in (url, f"{url}/snapshots/step-00000006", model):
        assert printed("evaluate", source, "--input_file", shards) == results
    assert f"{url} has no snapshot of step 2" in refused("fill-mask", url, "[MASK]", "--step=2")
    assert "holds no whole snapshot" in refused("fill-mask", s3.url(), "[MASK]")

    printed("report", url, "--output_dir", tmp_path / "report")
    assert any((tmp_path / "report").glob("*.html"))
    assert [row["loss"] for row in codistill.Run(url).metrics() if "loss" in row] == [
        row["loss"] for row in rows(expected)
    ]


def test_inspect_verifies_what_is_in_a_store(s3, finished, assets, printed, capsys):
    url, shards = finished[0], s3.upload(assets / "phase1")
    for place, line in ((url, f"{url}/snapshots/step-00000004  ok"), (shards, f"ok  {shards}/")):
        with pytest.raises(SystemExit, match="0"):
            printed("inspect", place)
        assert line in capsys.readouterr().out


def test_a_dry_run_writes_nothing_to_the_store(s3, finished, train):
    before = s3.names(url := finished[0])
    assert f"{url}/snapshots/step-00000006" in train(output_dir=url, dry_run=True).succeeds().output
    assert s3.names(url) == before


@pytest.mark.slow
def test_text_trains_from_a_stored_model_and_is_exported(s3, train, url, assets, tmp_path):
    tokens = {"shard_format": "tokens", "vocab_file": assets / "phase1" / "vocab.txt"}
    prepare(assets / "text.txt", output_dir=tmp_path / "shards", max_seq_length=24, **tokens)
    train(input_file=tmp_path / "shards", output_dir=(start := s3.url()), max_steps=1).succeeds()
    options = {"input_file": None, "config_file": None, "text": assets / "text.txt", "max_steps": 2}
    local = s3.download(start, tmp_path / "start")
    train(**options, init_checkpoint=local, output_dir=tmp_path / "expected").succeeds()
    train(**options, init_checkpoint=start, machine="second").succeeds()
    copy = s3.download(url, tmp_path / "copy")
    assert_identical(weights(copy), weights(tmp_path / "expected"))
    assert (copy / "model" / "config.json").exists()

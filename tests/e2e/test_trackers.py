"""`--report_to`, with a real MLflow server on loopback, and with W&B offline or against a mock."""

import json
import os
import socket
import struct
import subprocess
import sys
import time
from functools import partial
from urllib.request import Request, urlopen

import psutil
import pytest
from harness import flags, free_port, rows, snapshot, until
from proxy import Proxy

from codistill.cli.train import parse_train_config
from codistill.experiments.methods import chosen_values
from codistill.metrics import trackers
from codistill.metrics.jsonl import JsonLinesSink
from codistill.metrics.upload import Job, Progress
from codistill.options.flags import as_flags

QUIET = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
SECRET = "n0t-for-logs"
TEAMS = {"online_distillation": "weights", "distillation_steps": 2}


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """Sets variables here, and returns the hook that sets them in a rank."""

    def use(**more):
        folders = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
        variables = QUIET | dict.fromkeys(folders, str(tmp_path / "home")) | more
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Variables(variables)

    return use


class Variables(dict):
    def __call__(self, rank):
        os.environ.update(self)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The address of MLflow's own server, in one process and without its web pages."""
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    env = os.environ | QUIET
    env["_MLFLOW_SERVER_FILE_STORE"] = f"sqlite:///{folder}/runs.db"
    env["_MLFLOW_SERVER_ARTIFACT_ROOT"] = str(folder)
    command = [sys.executable, "-m", "flask", "--app=mlflow.server:app", "run", f"--port={port}"]
    with subprocess.Popen(command, env=env, cwd=folder) as process:
        try:
            until(lambda: process.poll() is not None or listens(port))
            ask(address := f"http://127.0.0.1:{port}", "experiments/search", max_results=1)
            yield address
        finally:
            process.kill()


def ask(server, path, **body):
    data, kind = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
    with urlopen(Request(f"{server}/api/2.0/mlflow/{path}", data, kind)) as answer:
        return json.load(answer)


def tracked(server, experiment):
    """Each run of an experiment by its name, with its loss at each step."""
    found = ask(server, f"experiments/get-by-name?experiment_name={experiment}")["experiment"]
    runs = ask(server, "runs/search", experiment_ids=[found["experiment_id"]])["runs"]
    for run in runs:
        query = f"run_id={run['info']['run_id']}&metric_key=loss&max_results=100"
        points = ask(server, f"metrics/get-history?{query}").get("metrics", [])
        run["losses"] = sorted((point["step"], point["value"]) for point in points)
    named = {run["info"]["run_name"]: run for run in runs}
    assert len(named) == len(runs)
    return named


def losses(run, team=0):
    return [(row["step"], row["loss"]) for row in rows(run, team)]


def offline_records(path):
    """A .wandb file is a LevelDB log, in blocks of 32 KiB, whose pieces make up the records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : (position := position + 7 + size)]
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def offline_runs(run):
    """By name, what each job wrote, oldest first: its id and group, and its losses."""
    found = {}
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        records = list(offline_records(path))
        about = next(record.run for record in records if record.HasField("run"))
        history = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.item}
            for each in (record.history for record in records)
        ]
        points = [(row["step"], row["loss"]) for row in history if "loss" in row]
        found.setdefault(about.display_name, []).append((about.run_id, about.run_group, points))
    return found


@pytest.mark.slow
def test_teams_lie_side_by_side_and_a_resumed_run_continues(train, run, server, environment):
    hook = environment(MLFLOW_TRACKING_URI=server, MLFLOW_EXPERIMENT_NAME="teams")
    for stop in (3, 6):
        job = train(2, hook=hook, **TEAMS, report_to="mlflow", steps_this_run=stop).succeeds()
        assert "--report_to" not in job.output
    runs = tracked(server, "teams")
    assert runs.keys() == {"run/team.0", "run/team.1"}
    for team in (0, 1):
        own = runs[f"run/team.{team}"]
        assert own["losses"] == losses(run, team) and len(own["losses"]) == 6
        assert own["info"]["status"] == "FINISHED"
        assert {"key": "learning_rate", "value": "0.02"} in own["data"]["params"]
        assert "eval_mlm_loss" in [metric["key"] for metric in own["data"]["metrics"]]


def test_wandb_offline_and_tensorboard(train, run, environment):
    for stop in (3, 6):
        options = {"report_to": "wandb", "steps_this_run": stop}
        job = train(hook=Also(environment(), "--report_to=tensorboard"), **options).succeeds()
        assert "--report_to" not in job.output
    first, second = offline_runs(run)["run/team.0"]
    assert first[:2] == second[:2] and first[1] == "run"
    assert (first[2], second[2]) == (losses(run)[:3], losses(run)[3:])
    assert all(b"mlm_loss" in path.read_bytes() for path in run.glob("tensorboard/team.0/*"))
    assert len(list(run.glob("tensorboard/team.0/*"))) == 2


class Also:
    def __init__(self, hook, *words):
        self.hook, self.words = hook, words

    def __call__(self, rank):
        self.hook(rank)
        return self.words


@pytest.mark.slow
def test_a_dead_server_costs_no_row_and_no_secret(train, run, server, environment):
    dead = f"http://user:{SECRET}@127.0.0.1:{free_port()}"
    job = train(hook=environment(MLFLOW_TRACKING_URI=dead), report_to="mlflow").succeeds()
    assert "mlflow is failing" in job.output and "lacks 7 row(s)" in job.output
    assert snapshot(run).position.step == 6
    written = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    assert SECRET not in job.output and not any(SECRET.encode() in data for data in written)

    hook = environment(MLFLOW_TRACKING_URI=server, MLFLOW_EXPERIMENT_NAME="late")
    assert "has reached step 6" in train(hook=hook, report_to="mlflow").succeeds().output
    assert tracked(server, "late")["run/team.0"]["losses"] == losses(run)


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_server_that_never_answers_holds_nothing_up(name, tmp_path, environment, caplog):
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        address = f"http://127.0.0.1:{stalled.getsockname()[1]}"
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        environment(MLFLOW_TRACKING_URI=address, **online)
        file = JsonLinesSink(tmp_path, 0, 1, 0, True)
        sink = trackers.TrackerSink(name, tmp_path, 0, {}, timeout=2)
        stalled.settimeout(90)
        with stalled.accept()[0]:
            start = time.monotonic()
            for step in range(1000):
                for each in (file, sink):
                    each.write(step, {"loss": 1.0})
            sink.close(1000)
            assert time.monotonic() - start < 10
    assert sink.process.poll() is not None and "lacks 1000 row(s)" in caplog.text


@pytest.mark.slow
def test_a_crash_is_reported_and_repeated_steps_are_sent_again(tmp_path, server, environment):
    environment(MLFLOW_TRACKING_URI=server, MLFLOW_EXPERIMENT_NAME="crash")

    def job(resumed_at, loss):
        file = JsonLinesSink(tmp_path, 0, 1, resumed_at, False)
        sink = trackers.TrackerSink("mlflow", tmp_path, 0, {}, timeout=900)
        for step in range(resumed_at + 1, 3):
            file.write(step, {"loss": loss, "grad_norm": float("nan"), "eval_mlm_loss/a+b": 1})
        sink.orders.close()  # As the death of its rank would.
        sink.process.wait(90)

    job(0, 1.0)
    job(1, 2.0)
    (run,) = tracked(server, "crash").values()
    assert run["losses"] == [(1, 1), (2, 1), (2, 2)] and run["info"]["status"] == "FAILED"


def report(name, run, steps, loss=1.0, midway=lambda sink: None, **options):
    """A job that writes a row at each step, and calls `midway` after the first."""
    file = JsonLinesSink(run, 0, 1, steps[0] - 1, False)
    sink = trackers.TrackerSink(name, run, 0, options, timeout=900)
    sink.patience = 90
    for step in steps:
        file.write(step, {"loss": loss, "eval_mlm_loss/../a//": 1})
        if step == steps[0]:
            midway(sink)
    sink.close(steps[-1])


@pytest.mark.slow
def test_mlflow_takes_changed_and_long_options(tmp_path, server, environment, caplog):
    environment(MLFLOW_TRACKING_URI=server, MLFLOW_EXPERIMENT_NAME="changed")
    report("mlflow", tmp_path, [1], max_steps=1, input_file=["shard"] * 30_000)
    report("mlflow", tmp_path, [2], max_steps=2)
    report("mlflow", tmp_path, [3], **{"a name that is refused!": 1})
    (run,) = tracked(server, "changed").values()
    assert run["losses"] == losses(tmp_path) and not caplog.text
    assert {"key": "max_steps", "value": "1"} in run["data"]["params"]
    assert {"key": "max_steps", "value": "2"} in run["data"]["tags"]


@pytest.mark.slow
def test_an_mlflow_run_that_is_deleted_meanwhile_is_replaced(tmp_path, server, environment):
    def delete(sink):
        until(lambda: sink.job.progress().rows)
        ask(server, "runs/delete", run_id=(first := sink.job.progress().id))
        with (tmp_path / "metrics.0.jsonl").open("a") as file:
            file.write('{"step": 2, "loss": 1}\n')
        until(lambda: sink.job.progress().id != first)

    environment(MLFLOW_TRACKING_URI=server, MLFLOW_EXPERIMENT_NAME="deleted")
    report("mlflow", tmp_path, [1], midway=delete)
    (run,) = tracked(server, "deleted").values()
    assert run["losses"] == [(1, 1), (2, 1)]


def wandb_answer(status, request):
    """Just enough of W&B's server, on which the run named `old` has been deleted."""
    body = json.loads(request.body)
    variables, data = body.get("variables"), {"viewer": {"entity": "me"}}
    if body.get("operationName") == "UpsertBucket":
        if variables["name"] == "old":
            refusal = {"message": "run old was previously created and deleted; try a new run id"}
            return status, json.dumps({"errors": [refusal]}).encode()
        project = {"name": "codistill", "entity": {"name": "me"}}
        data = {"upsertBucket": {"bucket": {"name": variables["name"], "project": project}}}
    elif body.get("operationName") == "CreateRunFiles":
        return 400, b"{}"
    return 200, json.dumps({"data": data}).encode()


@pytest.mark.slow
@pytest.mark.parametrize("status", [410, 409])
def test_a_deleted_wandb_run_is_replaced(tmp_path, environment, status):
    with Proxy() as mock:
        mock.answer = partial(wandb_answer, status)
        environment(WANDB_MODE="online", WANDB_BASE_URL=mock.address, WANDB_API_KEY="0" * 40)
        JsonLinesSink(tmp_path, 0, 1, 0, True).write(1, {"loss": 1.0})
        Job("wandb", str(tmp_path), 0).save(Progress("old", 1))
        report("wandb", tmp_path, [2], midway=lambda s: until(lambda: s.job.progress().rows == 2))
    streams = (json.loads(each.body) for each in mock.requests if "file_stream" in each.path)
    files = (each.get("files", {}).get("wandb-history.jsonl", {}) for each in streams)
    assert [json.loads(row)["step"] for file in files for row in file.get("content", [])] == [1, 2]


@pytest.mark.slow
def test_wandb_goes_on_when_its_helper_process_dies(tmp_path, environment):
    def kill(sink):
        until(lambda: sink.job.progress().rows)
        for child in psutil.Process(sink.process.pid).children():
            child.kill()
        for cut_short in tmp_path.glob("wandb/offline-run-*/*.wandb"):
            cut_short.unlink()
        time.sleep(1)
        with (tmp_path / "metrics.0.jsonl").open("a") as file:
            file.write('{"step": 2, "loss": 1}\n')
        until(lambda: sink.job.progress().rows == 2)

    environment()
    report("wandb", tmp_path, [1], midway=kill)
    assert offline_runs(tmp_path)[f"{tmp_path.name}/team.0"][-1][2] == [(2, 1)]


@pytest.mark.slow
def test_tensorboard_may_fail_and_shows_each_step_once(tmp_path, caplog):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("tensorboard", "trackers"):
        (tmp_path / name).touch()
    report("tensorboard", tmp_path, [1, 2])
    assert "tensorboard is failing" in caplog.text and len(losses(tmp_path)) == 2
    for name in ("tensorboard", "trackers"):
        (tmp_path / name).unlink()
    report("tensorboard", tmp_path, [3, 4, 5])
    time.sleep(1)  # The files are ordered by the second in their names.
    report("tensorboard", tmp_path, [4], loss=2.0)
    events = EventAccumulator(str(tmp_path / "tensorboard" / "team.0")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 1), (2, 1), (3, 1), (4, 2)]


def test_what_a_tracker_lacks_is_named(refused, base_options, run, monkeypatch):
    command = "train", "--dry_run", *flags(**base_options, output_dir=run), "--report_to"
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    assert "MLFLOW_TRACKING_URI" in refused(*command, "mlflow")
    assert "must be one of wandb, mlflow, tensorboard" in refused(*command, "comet")
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    assert "install codistill[wandb]" in refused(*command, "wandb")


def test_a_comparisons_runs_keep_their_trackers(base_options, run):
    words = [*flags(**base_options, output_dir=run), "--report_to", "wandb", "mlflow"]
    again = parse_train_config(as_flags(chosen_values(parse_train_config(words))))
    assert again.metrics.report_to == ("wandb", "mlflow")

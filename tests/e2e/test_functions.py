"""The commands as Python functions. Each call starts an interpreter, so there are few of them."""

import inspect
import re
import subprocess
import sys

import psutil
import pytest
import transformers
from harness import PATIENCE, Ranks, assert_same_run, rows, snapshot, until
from jupyter_client.manager import start_new_kernel
from labelled import write_task

import codistill
from codistill.api import functions
from codistill.cli.train import parse_train_config
from codistill.config import TrainConfig
from codistill.options.fields import offered


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.slow
def test_a_run_equals_the_commands_and_can_be_fine_tuned(
    train, base_options, run, tmp_path, capsys
):
    train().succeeds()
    ours = codistill.train(**base_options, output_dir=tmp_path / "ours")
    assert_same_run(ours, run)
    assert "step 6/6" in capsys.readouterr().out
    assert ours.metrics() == ours.metrics(team=0) == rows(ours, key="step")
    with pytest.raises(ValueError, match="holds no metrics of team 1"):
        ours.metrics(team=1)

    files = dict(zip(("train_file", "eval_file"), write_task(tmp_path, "classes"), strict=True))
    results = codistill.finetune(ours, **files, output_dir=tmp_path / "tuned", max_steps=2)
    assert 0 <= results["accuracy"] <= 1 and results["eval_rows"] == 24
    assert transformers.AutoConfig.from_pretrained(tmp_path / "tuned").num_labels == 3


@pytest.mark.slow
def test_a_fault_within_a_rank_is_raised(base_options, run):
    """The command ends its own process on this one."""
    options = base_options | {"learning_rate": 1e38, "optimizer": "adam"}
    with pytest.raises(ValueError, match=r"^team 0's .*not finite"):
        codistill.train(**options, output_dir=run)


def test_keywords_become_the_commands_flags(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(functions, "run_command", lambda _, words: calls.append(words))
    codistill.train(
        recipe=["corpus", "quickstart"],
        text=[tmp_path / "a b", "-c"],
        input_weights=[3, 0.5],
        output_dir=tmp_path,
        dynamic_masking=False,
        max_steps=None,
    )
    config = parse_train_config(calls[0])
    assert [path.name for path in config.data.text] == ["a b", "-c"]
    assert config.data.weights == [3, 0.5] and not config.data.dynamic_masking
    assert config.schedule.max_steps == 1200
    assert inspect.signature(codistill.train).parameters.keys() == offered(TrainConfig).keys()


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ({"lerning_rate": 1}, TypeError, "did you mean learning_rate"),
        ({"fsdp": "no"}, TypeError, "fsdp must be True or False"),
        ({"max_steps": {}}, TypeError, "max_steps takes numbers, strings or paths, not a dict"),
        ({"max_steps": 1.5}, ValueError, "^--max_steps: must be a whole number"),
        ({}, ValueError, "required: --output_dir"),
    ],
)
def test_a_bad_keyword_is_named(flags, kind, message):
    with pytest.raises(kind, match=message):
        codistill.train(**flags)


@pytest.mark.slow
def test_a_job_saves_and_stops_when_its_caller_is_killed(base_options, run):
    flags = {name: str(value) for name, value in base_options.items()}
    flags |= {"output_dir": str(run), "max_steps": 10**6, "num_steps_per_checkpoint": 10**6}
    with subprocess.Popen(
        [sys.executable, "-c", f"import codistill; codistill.train(**{flags})"]
    ) as caller:
        try:
            until(lambda: (run / "metrics.0.jsonl").exists() and rows(run))
            (job,) = psutil.Process(caller.pid).children()
        finally:
            caller.kill()
    until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)
    assert snapshot(run).position.step == rows(run)[-1]["step"]


@pytest.mark.slow
def test_in_a_jupyter_kernel(base_options, run, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    manager, client = start_new_kernel(startup_timeout=PATIENCE)

    def cell(code, interrupt_at=None):
        """What it printed, and the name of any exception."""
        texts = []

        def read(message):
            nonlocal interrupt_at
            texts.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at in "".join(texts):
                interrupt_at = None
                manager.interrupt_kernel()

        reply = client.execute_interactive(
            code, output_hook=read, timeout=PATIENCE, stop_on_error=False
        )
        return "".join(texts), reply["content"].get("ename")

    flags = {name: str(value) for name, value in base_options.items()}
    flags |= {"output_dir": str(run), "max_steps": 10**6, "num_steps_per_checkpoint": 10**6}
    try:
        assert cell(f"import codistill; flags = {flags}") == ("", None)
        text, error = cell("codistill.train(**flags)", interrupt_at="step 2/")
        stopped = snapshot(run).position.step
        assert error == "KeyboardInterrupt" and f"saving at step {stopped}" in text
        text, error = cell(f"run = codistill.train(**flags, steps_this_run={stopped + 2})")
        assert error is None and re.findall(r"step (\d+)/", text)[0] == str(stopped + 1)
        assert cell("print(run.metrics()[-1]['step'])") == (f"{stopped + 2}\n", None)
        assert cell("print(codistill.split(1).team_size)") == ("1\n", None)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def split_alone(rank):
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        codistill.split(2)
    for _ in range(2):
        teams = codistill.split(1)
        assert (teams.team, teams.dp_group.size(), teams.peer_group.size()) == (0, 1, 1)


def test_only_one_team_needs_no_launcher():
    Ranks(1, split_alone, env=lambda rank: {}).succeeds()

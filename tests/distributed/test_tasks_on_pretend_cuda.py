"""`distill`, `finetune` and `score` on the device in `pretend_cuda/`."""

import json

import families
import pytest
from conftest import documents, write_documents
from harness import Ranks, flags, rows
from labelled import write_pairs, write_task
from pretend_cuda import flash, hooks, syncs
from pretend_cuda.build import build_shim
from pretend_cuda.server import Server

from codistill.cli import main

STEPS = 20
BRIEF = flags(learning_rate=1e-3, max_steps=STEPS, train_batch_size=8)


def watch_training(rank, argv):
    hooks.watch_steps(rank)
    hooks.run_command(rank, argv)


def run_on_cpu(rank, argv):
    main(argv)


@pytest.fixture(scope="module")
def on_device(pytestconfig):
    server = Server(build_shim(pytestconfig.cache.mkdir("pretend_cuda")))

    def output(*argv):
        with server.forking():
            return Ranks(1, watch_training, list(map(str, argv))).succeeds().output

    return output


def predictions(folder):
    lines = (folder / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line)["prediction"] for line in lines]


@pytest.mark.parametrize(
    ("family", "kind", "precision"),
    [("modernbert", "scores", "bf16"), ("roberta", "scores", "fp16"), ("bert", "tags", "fp32")],
)
@pytest.mark.slow
def test_finetune_follows_the_cpu(on_device, printed, assets, tmp_path, family, kind, precision):
    model = families.save(families.network(family), tmp_path / "model", assets / "phase1")
    train, dev = write_task(tmp_path, kind)
    command = "finetune", model, *BRIEF, *flags(train_file=train, eval_file=dev), "--output_dir"
    output = on_device(*command, tmp_path / "device", f"--precision={precision}")
    assert f"in {precision} on cuda" in output
    assert (flash.ANNOUNCEMENT in output) == (precision != "fp32")
    waits = syncs.recordings(output)
    assert len(waits) == STEPS and not any(waits)

    printed(*command, tmp_path / "cpu", "--precision=fp32")
    expected = predictions(tmp_path / "cpu")
    close = expected if kind == "tags" else pytest.approx(expected, abs=0.5)
    assert predictions(tmp_path / "device") == close


@pytest.mark.slow
def test_score_follows_the_cpu(on_device, printed, assets, tmp_path):
    model = families.save(families.network("bert"), tmp_path / "model", assets / "phase1")
    write_task(tmp_path / "tasks" / "intents", "classes")
    write_pairs(tmp_path / "tasks" / "blimp")
    command = "score", model, *BRIEF, "--tasks", tmp_path / "tasks", "--random_baseline"
    command += "--seeds=1", "--precision=fp32", "--output_dir"
    assert printed(*command, tmp_path / "cpu") in on_device(*command, tmp_path / "device")


@pytest.mark.slow
def test_a_dry_run_estimates_for_the_device_and_times_it(on_device, base_options, run):
    options = base_options | {"precision": "bf16"}
    output = on_device("train", *flags(**options, output_dir=run, dry_run=True, link_mbps=10))
    assert "first GPU" in output and "on its host for snapshots" in output
    assert flash.ANNOUNCEMENT in output and "all-reduce, as" in output and "warning" not in output


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("modernbert", False, {"compile": True}),
        ("bert", "TokenClassification", {"compile": True, "hidden_weight": 1}),
        ("bert", "TokenClassification", {"compile": True}),
        ("distilbert", "SequenceClassification", {"compile": True, "distillation_weight": 1}),
        ("roberta", "SequenceClassification", {}),
    ],
)
@pytest.mark.slow
def test_distill_follows_the_cpu(on_device, assets, tmp_path, family, head, options):
    teacher = families.save(families.network(family, head), tmp_path / "model", assets / "phase1")
    text = write_documents(tmp_path / "text.txt", documents(3))
    usual = flags(text=text, max_steps=6, train_batch_size=8, num_workers=0)
    shapes = "--num_layers", "1", "--hidden_size", "8", "16", "--log_freq=1"
    command = ["distill", str(teacher), *shapes, *usual, *flags(**options), "--output_dir"]
    cpu = Ranks(1, run_on_cpu, [*command, str(tmp_path / "cpu"), "--precision=fp32"])
    output = on_device(*command, tmp_path / "device", "--precision=bf16")
    assert ("and replayed" in output) == ("compile" in options)
    waits = {sync.function for step in syncs.recordings(output) for sync in step}
    assert waits <= {"Replayed._capture"}
    cpu.succeeds()
    for team in range(2):
        ours, theirs = (
            [row["loss"] for row in rows(tmp_path / on, team)] for on in ("device", "cpu")
        )
        assert ours == pytest.approx(theirs, rel=0.1, abs=2e-3)

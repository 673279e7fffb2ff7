"""`finetune` and `score` on the device in `pretend_cuda/`."""

import json

import families
import pytest
from harness import Ranks, flags
from labelled import write_pairs, write_task
from pretend_cuda import flash, hooks, syncs
from pretend_cuda.build import build_shim
from pretend_cuda.server import Server

from codistill.training.loop import Trainer

STEPS = 20
BRIEF = flags(learning_rate=1e-3, max_steps=STEPS, train_batch_size=8)


def watch_training(rank, argv):
    Trainer._step = syncs.recording()(Trainer._step)
    hooks.run_command(rank, argv)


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


def test_a_dry_run_estimates_for_the_device_and_times_it(on_device, base_options, run):
    options = base_options | {"precision": "bf16"}
    output = on_device("train", *flags(**options, output_dir=run, dry_run=True, link_mbps=10))
    assert "first GPU" in output and "on its host for snapshots" in output
    assert flash.ANNOUNCEMENT in output and "all-reduce, as" in output and "warning" not in output

"""A long replayed run on the pretend device: what each step asks of a GPU, and what it learns."""

import json
from pydoc_data.topics import topics

import pytest
from conftest import CONFIGS, prepare
from harness import assert_same_run, rows, start_training
from pretend_cuda import hooks
from pretend_cuda.build import build_shim
from pretend_cuda.server import Server
from pretend_cuda.syncs import recordings

STEPS, SAMPLES, LENGTH = 50, 8, 32
HEAD_SIZES = {40, 80, 120, 160}  # The multiples of 5/32 of the tokens.
MOST_LAUNCHES = 35


@pytest.fixture(scope="module")
def runs(pytestconfig, tmp_path_factory):
    """Two teams that swap and are evaluated: in one job, in two, and with no graphs."""
    server = Server(build_shim(pytestconfig.cache.mkdir("pretend_cuda")))
    folder = tmp_path_factory.mktemp("replay")
    how = {"vocab_size": 200, "shard_format": "tokens", "max_seq_length": LENGTH}
    (model := folder / "model.json").write_text(json.dumps(CONFIGS["modern"]))
    # English that is always at hand.
    (text := folder / "text.txt").write_text("\n\n".join(topics.values()))
    usual = {
        "input_file": prepare(text, output_dir=folder / "shards", **how),
        "config_file": model,
        "precision": "bf16",
        "max_steps": STEPS,
        "train_batch_size": SAMPLES,
        "ema_decay": 0.9,
        "online_distillation": "weights",
        "burnin_steps": 0,
        "distillation_steps": 15,
        "eval_steps": 20,
        "num_eval_examples": 8,
        "log_freq": 1,
    }

    def run(name, **options):
        with server.forking():
            job = start_training(
                2, hooks.watch_launches, output_dir=folder / name, **usual, **options
            )
        return job.succeeds(patience=300).outputs[0]

    outputs = [run("resumed", compile=True, steps_this_run=33)]
    outputs += [run(name, compile=True) for name in ("resumed", "whole")]
    run("eager", no_compile=True)
    return folder, outputs


def test_every_step_issues_the_same_operations_on_a_few_shapes_with_no_host_sync(runs):
    folder, outputs = runs
    assert len(rows(folder / "resumed", key="eval_mlm_loss")) == 3
    steps = []
    for output in outputs[:2]:
        # A job's first step runs eagerly, and its second captures.
        assert not any(recordings(output)[2:]) and not recordings(output)[0]
        steps += hooks.printed_launches(output)[1:]
    assert len(steps) == STEPS - 2
    assert len({json.dumps(step["graphs"]) for step in steps}) == 1
    assert len(steps[0]["graphs"]) == 2 and all(steps[0]["graphs"])
    shapes = {tuple(step["shape"]) for step in steps}
    assert shapes == {(size, 0, SAMPLES * LENGTH) for size in HEAD_SIZES}
    plain = [step["outside"] for step in steps if not step["captures"] and not step["swaps"]]
    assert len(plain) >= STEPS - 12 and all(each == plain[0] for each in plain)
    assert 0.8 * MOST_LAUNCHES < len(plain[0]) <= MOST_LAUNCHES
    assert sum(step["swaps"] for step in steps) == 3


def test_a_replayed_run_resumes_exactly_and_follows_the_eager_one(runs):
    folder, outputs = runs
    assert "compiled and replayed" in outputs[2]
    assert_same_run(folder / "resumed", folder / "whole")
    replayed, eager = rows(folder / "whole"), rows(folder / "eager")
    assert [row["tokens_seen"] for row in replayed] == [row["tokens_seen"] for row in eager]
    for name in ("mlm_loss", "distillation_loss"):
        ours, theirs = ([row[name] for row in each] for each in (replayed, eager))
        assert ours == pytest.approx(theirs, rel=0.01, abs=0.01)
    assert 0 < replayed[-1]["mfu"] < 1

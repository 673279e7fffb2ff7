"""What a step asks of a GPU, counted on the pretend device. A small model waits for launches."""

import json

import pytest
from conftest import CONFIGS, prepare
from harness import rows, start_training
from pretend_cuda import kernels
from pretend_cuda.build import build_shim
from pretend_cuda.server import Server
from pretend_cuda.syncs import recordings


@pytest.fixture(scope="module")
def launch(pytestconfig, assets, tmp_path_factory):
    """Trains four layers on token shards, and gives the job's output and its rows of metrics."""
    server = Server(build_shim(pytestconfig.cache.mkdir("pretend_cuda")))
    folder = tmp_path_factory.mktemp("launches")
    how = {"tokenizer": assets / "phase1", "shard_format": "tokens", "max_seq_length": 32}
    shards = prepare(assets / "text.txt", output_dir=folder / "shards", **how)

    def run(kind, **options):
        output = tmp_path_factory.mktemp("run")
        layers = {"num_hidden_layers": 4, "global_attn_every_n_layers": 2}
        (config := folder / "model.json").write_text(json.dumps(CONFIGS[kind] | layers))
        options = {"max_steps": 3, "train_batch_size": 8, "precision": "bf16"} | options
        places = {"input_file": shards, "config_file": config, "output_dir": output}
        with server.forking():
            job = start_training(1, kernels.count_kernels, log_freq=1, **places, **options)
        return job.succeeds(patience=300).output, rows(output)

    return run


def assert_launches(output, most):
    """The last step has no more kernels than this, nor far fewer, and no step has a host sync."""
    counts = kernels.printed(output, kernels.KERNELS)[-1]
    total = sum(counts.values())
    assert 0.9 * most < total <= most, counts
    assert recordings(output) and not any(recordings(output))


@pytest.mark.parametrize(
    ("kind", "optimizer", "most"), [("classic", "adam", 338), ("modern", "muon", 435)]
)
@pytest.mark.slow
def test_the_kernels_in_a_step(launch, kind, optimizer, most):
    output, metrics = launch(kind, optimizer=optimizer)
    assert_launches(output, most)
    assert 0 < metrics[-1]["mfu"] < 1 and " mfu " in output


@pytest.mark.slow
def test_fixed_shapes_are_compiled_once_as_one_graph_for_each_pass(launch):
    options = {"optimizer": "muon", "fixed_shapes": True, "max_steps": 6, "learning_rate": 0.01}
    options["extra_masking"] = 0  # Each rate of masking has its own shape.
    output, metrics = launch("modern", compile=True, **options)
    assert len(kernels.printed(output, kernels.GRAPH)) == 2
    assert_launches(output, 167)
    assert [row["tokens_seen"] for row in metrics] == [8 * 32 * step for step in range(1, 7)]
    plain = launch("modern", **options)[1]
    assert [row["loss"] for row in metrics] == pytest.approx([r["loss"] for r in plain], rel=1e-3)

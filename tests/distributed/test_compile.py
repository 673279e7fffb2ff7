"""Compiled layers give the same results, on whichever device the machine has."""

from functools import partial

import pytest
import torch
from conftest import CONFIGS
from harness import flags, on_ranks, rows
from modes import OVERLAP, assert_same_to_rounding
from samples import assert_near, backward, padded_rows
from torch.nn.parallel import DistributedDataParallel

from codistill.distributed.teams import accelerator
from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import parse_config


@pytest.mark.parametrize("kind", ["classic", "modern"])
@pytest.mark.slow
def test_new_batches_need_no_new_kernels_and_give_the_same_gradients(kind):
    device = accelerator()
    # On a GPU, compiled dropout draws other masks.
    values = CONFIGS["exact" if kind == "classic" and device.type != "cpu" else kind]
    plain = build_model(parse_config(values | {"vocab_size": 101}, "test")).to(device)
    compiled = build_model(plain.config).to(device)
    compiled.load_state_dict(plain.state_dict())
    compiled.compile_layers()
    for n, lengths in enumerate([(20, 20, 13, 4), (31, 9), (40, 17, 16, 15, 8, 3), (1,)]):
        batch = Batch.pack(*padded_rows(101, (*lengths, 5))).to(device)
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            for model in (plain, compiled):
                torch.manual_seed(n)
                backward(model, batch)
    for (name, ours), theirs in zip(compiled.named_parameters(), plain.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, name)


def test_a_compiled_job_follows_the_plain_one(train, run, tmp_path, assets):
    options = OVERLAP | {"swap_precision": "fp32", "config_file": assets / "exact.json"}
    train(2, output_dir=tmp_path / "plain", **options).succeeds()
    job = train(2, compile=True, **options).succeeds(patience=400)
    assert ", compiled" in job.output and rows(run)[-1]["distillation_loss"] > 0
    assert_same_to_rounding(run, tmp_path / "plain")


def test_what_cannot_be_compiled_is_refused_before_the_start(refused, base_options, monkeypatch):
    words = flags(**base_options, output_dir="unused", compile=True, dry_run=True)
    assert "cannot be --deterministic" in refused("train", *words, "--deterministic")
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, "absent")
    assert "--compile needs the compiler absent" in refused("train", *words)


def graphs_under_ddp(rank):
    graphs = []
    torch.compile = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    config = {"hidden_size": 768, "num_hidden_layers": 1, "vocab_size": 101}
    model = build_model(parse_config(config, "test"))
    model.compile_layers()
    DistributedDataParallel(model)(Batch.pack(*padded_rows(101)))
    return len(graphs)


def test_ddp_does_not_cut_a_wide_layer_into_more_graphs():
    assert on_ranks(1, graphs_under_ddp) == [1]  # The CPU's kernel takes the first stretch.

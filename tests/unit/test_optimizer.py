from pathlib import Path

import pytest
import reference
import torch
from conftest import CONFIGS
from harness import assert_identical
from samples import padded_rows, set_gradients
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from codistill import Teams
from codistill.compat.dialects import OLDER_DEFAULTS
from codistill.config import TrainConfig
from codistill.metrics.meter import Meter
from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import parse_config
from codistill.optim import precision
from codistill.optim.config import OPTIMIZERS
from codistill.optim.optimizer import optimizer_class
from codistill.optim.parameters import Parameters
from codistill.options.fields import build, choices, fields
from codistill.parallel.replica import ParallelDims
from codistill.spec.models import TeamModels
from codistill.training.builders import (
    build_schedule,
    build_train_module,
)
from codistill.training.step import StepBatch


def options(**values):
    return build(TrainConfig, OLDER_DEFAULTS | {"output_dir": Path()} | values)


def network():
    torch.manual_seed(0)
    model = nn.ModuleDict({"a": nn.Linear(5, 4), "norm": nn.LayerNorm(4), "zero": nn.Linear(4, 3)})
    nn.init.zeros_(model["zero"].weight)
    return model


def build_optimizer(model, name):
    parameters = Parameters(dict(model.named_parameters()), ["a.weight"])
    return optimizer_class(name)(parameters, options(optimizer=name).optimizer)


@pytest.mark.parametrize("name", ["lamb", "adam", "bert_lamb", "bert_adam"])
def test_updates_match_the_equations_through_clipping_scaling_and_a_skip(name):
    ours, theirs = network(), network()
    optimizer = build_optimizer(ours, name)
    expected = reference.Optimizer(theirs, lamb="lamb" in name, bert="bert" in name)
    for step, size in enumerate([5, 0.01, torch.nan, 1, torch.inf, 0.1]):
        set_gradients(ours, step, size * 64)
        set_gradients(theirs, step, size)
        skipped = not optimizer.step(torch.tensor(0.1), loss_scale=torch.tensor(64.0)).isfinite()
        assert skipped == (step in (2, 4))
        if not skipped:
            expected.step(0.1)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizers_state_is_saved_and_restored(name):
    def run(model, optimizer, seeds):
        for seed in seeds:
            set_gradients(model, seed, 1)
            optimizer.step(torch.tensor(0.1), torch.tensor(1.0))

    models = network(), network()
    first, second = (build_optimizer(model, name) for model in models)
    run(models[0], first, range(2))
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(first.state_dict())
    run(models[0], first, range(2, 4))
    run(models[1], second, range(2, 4))
    assert_identical(models[0].state_dict(), models[1].state_dict())
    assert_identical(first.state_dict(), second.state_dict())


def test_the_lowered_copies_exist_only_while_they_are_true():
    model = network()
    parameters = Parameters(dict(model.named_parameters()), lowered_dtype=torch.bfloat16)
    for value in (1.0, 2.0):
        model.load_state_dict({k: torch.full_like(v, value) for k, v in model.state_dict().items()})
        with parameters.lowered():
            assert all((weight.lowered == value).all() for weight in model.parameters())
            assert model["a"].weight.lowered.dtype == torch.bfloat16
        assert not any(hasattr(weight, "lowered") for weight in model.parameters())


def test_the_flag_offers_every_optimizer():
    assert choices(fields(TrainConfig)["optimizer"]) == list(OPTIMIZERS)


def test_schedules_keep_the_older_trainers_curves():
    common = {"learning_rate": 2, "max_steps": 100, "warmup_proportion": 0.36}
    lamb, adam, square = (
        [build_schedule(options(**common, **own))(step) for step in (0, 18, 36, 84)]
        for own in ({}, {"optimizer": "adam"}, {"optimizer": "adam", "lr_decay_power": 2})
    )
    assert lamb == pytest.approx([0, 1, 1.6, 0.8])
    assert adam == pytest.approx([0, 1, 2, 0.5])
    assert square == pytest.approx([0, 1, 2, 0.125])


def test_a_dynamic_scale_halves_and_doubles_and_a_static_one_stays(monkeypatch):
    monkeypatch.setattr(precision, "_GROWTH_INTERVAL", 2)
    for dynamic, expected in {True: [2, 1, 1, 1, 2, 2, 4], False: [4] * 7}.items():
        scale, seen = precision.LossScale(4, dynamic), []
        for skipped in [True, True, True, False, False, False, False]:
            scale.update(torch.tensor(skipped))
            seen.append(scale.value.item())
        assert seen == expected


@pytest.mark.parametrize(
    ("amd", "avx512_bf16", "amx", "expected"),
    [
        (True, True, False, "bf16"),
        (True, False, False, "fp32"),
        (False, True, True, "bf16"),
        (False, True, False, "fp32"),
    ],
)
def test_auto_takes_bf16_only_where_it_is_faster(monkeypatch, amd, avx512_bf16, amx, expected):
    monkeypatch.setattr(precision, "is_amd", lambda: amd)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert precision.choose_precision("auto", torch.device("cpu"), 768) == expected
    assert precision.choose_precision("auto", torch.device("cpu"), 16) == "fp32"


@pytest.mark.parametrize("kind", ["classic", "modern"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_never_reads_a_value_back_from_the_device(kind, name):
    """Meta tensors have no values, so any host sync, or shape that depends on data, raises."""
    device, fused = torch.device("meta"), []

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "_fused_adam" in function.__name__:  # The meta device has no such kernel.
                return fused.append(function)
            return function(*args, **kwargs or {})

    model = build_model(parse_config(CONFIGS[kind] | {"vocab_size": 101}, "test")).to(device)
    chosen = options(optimizer=name, online_distillation="overlap")
    dims, models = ParallelDims(Teams(2, 0, 1, 0, None, None), device), [model.config] * 2
    train_module = build_train_module(model, chosen, TeamModels(models, None), dims, "fp32")
    train_module.codistiller._exchange.received = True
    meter = Meter(torch.device("cpu"), train_module.loss_weights, train_module.timers)
    meter.window, meter.totals = meter.window.to(device), meter.totals.to(device)
    with Kernels():
        batch = Batch.pack(*padded_rows(101)).to(device)
        meter.add(train_module.step(StepBatch([batch] * 2), 0.1))
    assert fused

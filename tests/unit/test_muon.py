"""Muon against torch's own, the WSD schedule, and the moving average."""

import copy
from pathlib import Path

import pytest
import torch
from conftest import CONFIGS
from harness import assert_identical
from samples import set_gradients
from torch import nn

from codistill.compat.dialects import OLDER_DEFAULTS
from codistill.config import TrainConfig
from codistill.models.build import build_meta_model
from codistill.models.config import parse_config
from codistill.optim.ema import MovingAverage
from codistill.optim.muon import Muon, orthogonalise
from codistill.optim.parameters import Parameters
from codistill.options.fields import build
from codistill.training.builders import build_schedule, hidden_matrices

HIDDEN = ["1.weight", "2.weight", "3.weight"]  # One is wide, one tall and one square.


def options(**values):
    usual = {"output_dir": Path(), "embedding_lr_scale": 1.0}
    return build(TrainConfig, OLDER_DEFAULTS | usual | values)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(9, 24), nn.Linear(24, 16), nn.Linear(16, 24), nn.Linear(24, 24)
    )


def muon(model, **values):
    config = options(optimizer="muon", weight_decay_rate=0.1, **values)
    return Muon(Parameters(dict(model.named_parameters()), HIDDEN), config.optimizer)


def test_muon_matches_torchs_through_clipping_scaling_and_a_skip():
    ours, theirs, start = network(), network(), network().state_dict()
    named, optimizer = dict(theirs.named_parameters()), muon(ours)
    vectors = [weight for weight in named.values() if weight.ndim == 1]
    rest = [{"params": [named["0.weight"]]}, {"params": vectors, "weight_decay": 0}]
    expected = (
        torch.optim.Muon(
            [named[n] for n in HIDDEN], 0.05, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(rest, 0.05, weight_decay=0.1),
    )
    for step, size in enumerate([torch.inf, 5, 0.01, torch.nan, 1, 0.001]):
        before = copy.deepcopy(ours.state_dict())
        set_gradients(ours, step, size * 64)
        if not optimizer.step(torch.tensor(0.05), torch.tensor(64.0)).isfinite():
            assert step in (0, 3)
            assert_identical(ours.state_dict(), before)
            continue
        set_gradients(theirs, step, size)
        nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        for each in expected:
            each.step()
        for name, weight in ours.state_dict().items():
            error = (weight - named[name]).norm() / (weight - start[name]).norm()
            assert error < (0.03 if name in HIDDEN else 1e-4), name  # torch iterates in bf16.


def test_a_lower_rate_for_embeddings_shortens_their_updates_and_keeps_their_decay():
    plain, slower, start = network(), network(), network().state_dict()
    for model, scale in ((plain, 1), (slower, 0.25)):
        optimizer = muon(model, embedding_lr_scale=scale)
        set_gradients(model, 0, 1)
        optimizer.step(torch.tensor(0.05), torch.tensor(1.0))
    decayed = start["0.weight"] * (1 - 0.05 * 0.1)
    expected = plain.state_dict() | {"0.weight": decayed.lerp(plain[0].weight.data, 0.25)}
    torch.testing.assert_close(slower.state_dict(), expected)


def test_the_iteration_keeps_the_singular_vectors_and_evens_out_their_values():
    torch.manual_seed(0)
    stack = torch.randn(3, 12, 20, dtype=torch.float64) * torch.logspace(0, -1, 12)[:, None]
    u, _, vh = torch.linalg.svd(stack, full_matrices=False)
    inner = u.mT @ orthogonalise(stack) @ vh.mT
    values = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, torch.diag_embed(values))
    assert values.min() > 0.65 and values.max() < 1.25
    assert not orthogonalise(torch.zeros(1, 2, 3)).any()


@pytest.mark.parametrize("tokens", [101, 32, 16])  # The layers' widths are 32 and 16.
@pytest.mark.parametrize("name", ["classic", "modern"])
def test_only_hidden_matrices_are_orthogonalised(name, tokens):
    values = CONFIGS[name] | {"vocab_size": tokens, "tie_word_embeddings": False}
    model = build_meta_model(parse_config(values, name))
    matrices = {name for name, weight in model.named_parameters() if weight.ndim == 2}
    left = {"words.weight", "mlm.decoder.weight"}
    left |= {"positions.weight", "segments.weight", "nsp.weight"} if name == "classic" else set()
    assert matrices - set(hidden_matrices(model)) == left


@pytest.mark.parametrize("optimizer", ["lamb", "muon"])
def test_wsd_warms_up_stays_flat_and_cools_down(optimizer):
    def rates(**values):
        usual = {"lr_schedule": "wsd", "learning_rate": 4, "warmup_steps": 2, "max_steps": 10}
        return list(map(build_schedule(options(optimizer=optimizer, **usual | values)), range(10)))

    assert rates(cooldown_steps=4) == pytest.approx([0, 2, 4, 4, 4, 4, 4, 3, 2, 1])
    assert rates(cooldown_proportion=0.2, lr_decay_power=2)[7:] == pytest.approx([4, 4, 1])
    assert rates(cooldown_steps=99) == pytest.approx([0, 2, 4, 3.5, 3, 2.5, 2, 1.5, 1, 0.5])


def test_the_moving_average_weighs_each_step_and_can_stand_in_for_the_model():
    model, seen = nn.Linear(1, 1, bias=False), [3.0, -1.0, 8.0, 2.0]
    average = MovingAverage(model, Parameters(dict(model.named_parameters())), 0.5)
    for value in seen:
        model.weight.data.fill_(value)
        average.step()
    with average.applied():
        assert model.weight.item() == pytest.approx((3 - 1 * 2 + 8 * 4 + 2 * 8) / 15)
    assert model.weight.item() == 2

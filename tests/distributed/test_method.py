"""Proof that the trainer is the method, on real processes."""

from functools import partial
from itertools import permutations

import h5py
import pytest
import reference
import torch
from harness import assert_identical, rows, snapshot, weights
from modes import ADAM, LOGIT, OVERLAP, SWAP, TOP_K, assert_close, assert_follows_the_equations

from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Shard
from codistill.eval.held_out import held_out_rows
from codistill.training.loop import Trainer

SOFT = {
    "distillation_loss": "cross_entropy",
    "distillation_temperature": 2,
    "distillation_weight": 3,
}

PUBLISHED_DILOCO = {"diloco_steps": 2, "diloco_lr": 0.7, "diloco_momentum": 0.9}


@pytest.mark.parametrize(
    ("ranks", "config", "options"),
    [
        (2, "exact", {}),
        (2, "exact", SWAP),
        (2, "exact", LOGIT),
        (2, "exact", SWAP | SOFT | {"burnin_steps": 0, "disable_weight_tying": False}),
        (4, "exact", SWAP | {"gradient_accumulation_steps": 2, "checkpoint_activations": True}),
        (4, "exact", LOGIT | SOFT | {"gradient_accumulation_steps": 3, "dynamic_masking": True}),
        (3, "exact", SWAP | {"num_teams": 3, "distillation_temperature": 0.5}),
        (3, "modern", LOGIT | ADAM | {"num_teams": 3}),
        (4, "modern", SWAP | SOFT | ADAM),
        (4, "exact", OVERLAP | {"swap_precision": "bf16", "gradient_accumulation_steps": 2}),
        (2, "exact", OVERLAP | {"swap_precision": "fp32", "swap_delay": 2, "burnin_steps": 0}),
        (2, "exact", SWAP | {"swap_precision": "int8", "burnin_steps": 0, "distillation_steps": 9}),
        (4, "exact", OVERLAP | {"swap_precision": "fp32", "num_teams": 4, "topology": "ring"}),
        (3, "exact,deep,exact", OVERLAP | {"swap_precision": "fp32", "num_teams": 3}),
        (2, "deep,modern", LOGIT | ADAM),
        (4, "exact", TOP_K | SOFT | {"gradient_accumulation_steps": 2}),
        (3, "exact", TOP_K | {"num_teams": 3}),
        (4, "exact,deep,deep,exact", TOP_K | {"num_teams": 4, "topology": "ring"}),
        (4, "exact", OVERLAP | {"swap_precision": "fp32", "fsdp": True}),
        (4, "exact", SWAP | {"tensor_parallel_size": 2, "burnin_steps": 0}),
        (3, "exact", PUBLISHED_DILOCO | {"num_teams": 3}),
        (4, "exact", SWAP | {"diloco_steps": 2, "diloco_lr": 1, "diloco_momentum": 0.5}),
        (4, "exact", SWAP | {"tensor_parallel_size": 2, "fsdp": True} | PUBLISHED_DILOCO),
    ],
)
@pytest.mark.first_case
def test_each_mode_matches_the_equations(train, run, base_options, assets, ranks, config, options):
    files = ",".join(str(assets / f"{name}.json") for name in config.split(","))
    assert_follows_the_equations(train, run, ranks, base_options | options | {"config_file": files})


@pytest.mark.parametrize("mode", [SWAP, LOGIT])
@pytest.mark.first_case
def test_ranks_and_accumulation_change_nothing(train, tmp_path, assets, mode):
    options = mode | {"config_file": assets / "exact.json", "dynamic_masking": True}
    layouts = {"plain": (2, 1), "ranks": (4, 1), "pieces": (2, 4)}
    for name, (ranks, pieces) in layouts.items():
        train(
            ranks, output_dir=tmp_path / name, gradient_accumulation_steps=pieces, **options
        ).succeeds()
    for name in ("ranks", "pieces"):
        for team in (0, 1):
            assert_close(weights(tmp_path / name, team), weights(tmp_path / "plain", team))


@pytest.mark.parametrize(("ranks", "layout"), [(3, {}), (6, {"tensor_parallel_size": 2})])
def test_agreement_divergence_and_the_ensemble(train, run, assets, ranks, layout):
    data = assets / "phase1" / "corpus_training_0.hdf5"
    train(ranks, num_teams=3, eval_dir=data, eval_batch_size=7, **layout).succeeds()
    everything = next(held_out_rows([Shard(data)], Limits(101, 48, 2), 999, 999))
    models = [
        reference.transformers_model(snapshot(run).config(0), weights(run, n)) for n in range(3)
    ]
    logits, labels = zip(*(reference.predict(m, everything)[0] for m in models), strict=True)
    pairs = list(permutations(logits, 2))
    agreement = sum((a.argmax(1) == b.argmax(1)).float().mean() for a, b in pairs) / 6
    divergence = sum(reference.divergence(a, [b]) for a, b in pairs) / 6
    ensemble = torch.nn.functional.nll_loss(torch.stack(logits).softmax(2).mean(0).log(), labels[0])
    for team in range(3):
        (row,) = rows(run, team, "eval_agreement")
        assert row["eval_agreement"] == pytest.approx(agreement.item(), abs=1e-5)
        assert row["eval_ensemble_loss"] == pytest.approx(ensemble.item(), rel=1e-5)
        assert row["eval_divergence"] == pytest.approx(divergence.item(), rel=0.1)


def save_each_ranks_weights(folder, rank):
    def train(self, inner=Trainer.train):
        end = inner(self)
        torch.save(self.train_module.model.state_dict(), folder / f"{rank}.pt")
        return end

    Trainer.train = train


def test_ranks_of_a_team_stay_identical_and_teams_differ(train, tmp_path):
    train(4, hook=partial(save_each_ranks_weights, tmp_path), **SWAP).succeeds()
    a0, a1, b0, b1 = (torch.load(tmp_path / f"{rank}.pt") for rank in range(4))
    assert_identical(a0, a1)
    assert_identical(b0, b1)
    assert not any(torch.equal(a0[name], b0[name]) for name in a0)


def test_weight_zero_is_independent_training(train, tmp_path):
    train(2, output_dir=tmp_path / "zero", distillation_weight=0, **SWAP).succeeds()
    train(2, output_dir=tmp_path / "apart", num_teams=2).succeeds()
    train(1, output_dir=tmp_path / "alone").succeeds()
    assert_identical(weights(tmp_path / "apart", 0), weights(tmp_path / "alone"))
    for team in 0, 1:  # A loss with only one term takes a shortcut, which rounds differently.
        assert_close(weights(tmp_path / "zero", team), weights(tmp_path / "apart", team))


def test_peer_dropout_changes_only_the_targets(train, tmp_path):
    train(2, output_dir=tmp_path / "off", **SWAP).succeeds()
    train(2, output_dir=tmp_path / "on", peer_dropout=True, **SWAP).succeeds()
    off, on = (rows(tmp_path / name)[2] for name in ("off", "on"))
    assert off["mlm_loss"] == on["mlm_loss"]
    assert off["distillation_loss"] != on["distillation_loss"]


@pytest.mark.parametrize(("config", "mode"), [("classic", SWAP), ("modern", LOGIT)])
def test_ranks_and_steps_with_nothing_masked(train, run, assets, tmp_path, config, mode):
    with (
        h5py.File(assets / "phase1" / "corpus_training_0.hdf5") as source,
        h5py.File(tmp_path / "few_training.hdf5", "w") as shard,
    ):
        for name in source:
            shard[name] = source[name][:8]
        shard["masked_lm_positions"][1:] = 0
    options = {"input_file": tmp_path / "*.hdf5", "vocab_file": assets / "phase1" / "vocab.txt"}
    config_file = assets / f"{config}.json"
    train(4, config_file=config_file, train_batch_size=4, **options, **mode).succeeds()
    losses = [row["mlm_loss"] for row in rows(run)]
    assert losses.count(0) == 3 and max(losses) > 1  # One row in each epoch of two steps has masks.
    assert rows(run)[-1]["skipped_steps"] == 0
    assert all(weight.isfinite().all() for weight in weights(run).values())

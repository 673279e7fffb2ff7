"""Half precision and loss scaling, in whole jobs."""

import pytest
import torch
from harness import flags, rows, snapshot, weights
from modes import SWAP

from codistill.ops.cpu import kernels


@pytest.mark.parametrize(
    "chosen",
    [
        {"precision": "bf16"},
        {"precision": "fp16", "loss_scale": 128},
        {"precision": "fp16", "init_loss_scale": 1024},
    ],
)
@pytest.mark.first_case
def test_half_precision_follows_fp32(train, tmp_path, chosen):
    options = {"online_distillation": "logit", "burnin_steps": 2}
    train(2, output_dir=tmp_path / "full", **options).succeeds()
    train(2, output_dir=tmp_path / "half", **options, **chosen).succeeds()
    full, half = ([row["loss"] for row in rows(tmp_path / name)] for name in ("full", "half"))
    assert half != full and half == pytest.approx(full, rel=0.02)
    assert weights(tmp_path / "half")["words.weight"].dtype == torch.float32


def test_a_peer_of_low_precision_teaches_nearly_the_same(train, tmp_path):
    losses = {}
    for peer in (None, "bf16", "int8"):
        train(2, output_dir=tmp_path / str(peer), peer_precision=peer, **SWAP).succeeds()
        losses[peer] = [row["distillation_loss"] for row in rows(tmp_path / str(peer))]
    for lower in losses["bf16"], losses["int8"]:
        assert lower != losses[None] and lower == pytest.approx(losses[None], rel=0.02)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"peer_precision": "int8"}, "applies only with --online_distillation"),
        ({"peer_precision": "int8"} | SWAP, "needs a CPU and a C++ compiler"),
        ({"fixed_shapes": True}, "needs token shards"),
    ],
)
def test_a_speed_flag_that_cannot_apply_is_refused(
    refused, base_options, run, monkeypatch, options, phrase
):
    monkeypatch.setattr(kernels, "library", lambda: None)
    assert phrase in refused(
        "train", *flags(**base_options | options, output_dir=run, dry_run=True)
    )


def test_a_dynamic_scale_comes_down_until_steps_succeed(train, run):
    train(2, precision="fp16", max_steps=20, online_distillation="original").succeeds()
    skipped = rows(run)[-1]["skipped_steps"]
    assert 0 < skipped < 15
    assert snapshot(run).read(0, "state")["loss_scale.value"] == 2.0 ** (20 - skipped)

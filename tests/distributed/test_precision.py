"""Half precision and loss scaling, in whole jobs."""

import pytest
import torch
from harness import rows, snapshot, weights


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


def test_a_dynamic_scale_comes_down_until_steps_succeed(train, run):
    train(2, precision="fp16", max_steps=20, online_distillation="original").succeeds()
    skipped = rows(run)[-1]["skipped_steps"]
    assert 0 < skipped < 15
    assert snapshot(run).read(0, "state")["loss_scale.value"] == 2.0 ** (20 - skipped)

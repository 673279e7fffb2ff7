"""A family of sizes in one run."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_identical, assert_same_run, flags, rows, snapshot, weights

from codistill.checkpoint.loading import open_model
from codistill.cli.train import parse_train_config
from codistill.spec.run import build_run_spec
from codistill.training.dataloader import build_dataloader


@pytest.fixture
def family(assets):
    return {"config_file": f"{assets / 'exact.json'},{assets / 'deep.json'}"}


def test_several_models_make_a_family_unless_teams_are_asked_for():
    words = ["--input_file=x", "--output_dir=absent", "--config_file", "mini", "tiny"]
    config = parse_train_config(words)
    assert config.distill.family and (config.num_teams, config.parallel.num_ranks) == (2, 1)
    assert parse_train_config([*words, "--online_distillation=logit"]).parallel.num_ranks == 2
    assert not parse_train_config([*words, "--num_teams=2"]).distill.enabled


def test_the_large_model_trains_as_it_would_alone_and_the_run_resumes_exactly(
    train, run, assets, tmp_path
):
    files = {"config_file": f"{assets / 'deep.json'},{assets / 'modern.json'}", "burnin_steps": 1}
    alone = train(config_file=assets / "deep.json", output_dir=tmp_path / "alone")
    whole = train(**files, output_dir=tmp_path / "whole")
    train(**files, steps_this_run=3).succeeds()
    train(**files).succeeds()
    alone.succeeds(), whole.succeeds()
    assert_identical(weights(run, 0), weights(tmp_path / "alone"))
    assert_same_run(run, tmp_path / "whole")
    assert [row["distillation_loss"] > 0 for row in rows(run, 1)] == [False] + [True] * 5
    assert rows(run, 1)[-1]["learning_rate"] > rows(run, 0)[-1]["learning_rate"]
    assert [snapshot(run).config(team).hidden_size for team in range(2)] == [24, 16]


def test_the_small_model_learns_the_large_ones_predictions(train, run, family, base_options):
    """Ranks and micro-batches change nothing, and the large model is not the first."""
    train(2, **family, steps_this_run=2, gradient_accumulation_steps=2).succeeds()
    small, large = (open_model(str(run), team).model() for team in range(2))
    config = parse_train_config(flags(**base_options | family, output_dir=run))
    spec = build_run_spec(config, 1, torch.device("cpu"))
    (batch,) = next(build_dataloader(spec, 0, 0, torch.device("cpu"))).micro_batches[:1]
    expected = 0
    for head in ("mlm", "nsp"):
        logs = (model(batch)[head][:].detach().log_softmax(1) for model in (small, large))
        expected += float(F.kl_div(*logs, log_target=True, reduction="batchmean"))
    train(2, **family, steps_this_run=3, gradient_accumulation_steps=2).succeeds()
    assert rows(run, 0)[2]["distillation_loss"] == pytest.approx(expected, rel=1e-3)
    assert not any(row["distillation_loss"] for row in rows(run, 1))


@pytest.mark.slow
def test_a_family_on_text_exports_each_model(train, run, family, assets):
    train(**family, input_file=None, text=assets / "text.txt", max_seq_length=16).succeeds()
    widths = [open_model(str(run / "model" / name)).config.hidden_size for name in ("2x16", "3x24")]
    assert widths == [16, 24]

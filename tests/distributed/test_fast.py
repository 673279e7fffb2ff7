"""The defaults for a new model: their rate, their masks and their starting weights."""

import re

import numpy as np
import pytest
import torch
import transformers
from harness import assert_identical, assert_same_run, rows, snapshot, weights

from codistill.checkpoint.names import to_transformers
from codistill.cli.train import parse_train_config
from codistill.data.loader import Request
from codistill.models.build import build_model, fresh_weights
from codistill.models.config import parse_config
from codistill.models.local_init import attending_locally
from codistill.spec.run import build_run_spec

FAST = {"recipe": "fast", "learning_rate": None, "warmup_proportion": None, "max_steps": 10}


@pytest.mark.parametrize(("width", "heads"), [(64, 2), (256, 4)])
def test_each_head_starts_on_a_neighbour_as_transformers_computes_it(width, heads):
    values = {"model_type": "modernbert", "hidden_size": width, "num_attention_heads": heads}
    values |= {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 500}
    config = parse_config(values, "a test")
    torch.manual_seed(0)
    ours = build_model(config)
    ours.load_state_dict(dict(attending_locally(fresh_weights(ours), config)))
    theirs = transformers.ModernBertForMaskedLM(
        transformers.ModernBertConfig(**config.to_json() | {"pad_token_id": 0})
    )
    theirs.set_attn_implementation("eager")
    theirs.load_state_dict(to_transformers(ours.state_dict(), config), strict=False)
    for layer in theirs(torch.randint(5, 500, (4, 40)), output_attentions=True).attentions:
        around_token_20 = layer[:, :, 20].mean(0)
        assert (around_token_20.argmax(1) - 20).tolist() == [1, -1, 2, -2][:heads]
        assert (around_token_20[:, 16:25].sum(1) > 0.9).all()


def test_classic_berts_heads_start_on_a_neighbour_too():
    values = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = parse_config(values | {"intermediate_size": 64, "vocab_size": 500}, "a test")
    torch.manual_seed(0)
    weights = dict(attending_locally(fresh_weights(build_model(config)), config))
    theirs = transformers.BertForPreTraining(transformers.BertConfig(**config.to_json())).eval()
    theirs.set_attn_implementation("eager")
    theirs.load_state_dict(to_transformers(weights, config), strict=False)
    (layer,) = theirs(torch.randint(5, 500, (4, 40)), output_attentions=True).attentions
    around_token_20 = layer[:, :, 20].mean(0)
    assert (around_token_20.argmax(1) - 20).tolist() == [1, -1, 2, -2]
    assert (around_token_20[:, 16:25].sum(1) > 0.9).all()


def test_masking_falls_to_the_prepared_rate(assets, tmp_path):
    flags = ["--recipe=fast", f"--config_file={assets / 'modern.json'}", f"--output_dir={tmp_path}"]
    config = parse_train_config([*flags, f"--input_file={assets / 'phase2'}"])
    extras = [config.extra_masking_at(step) for step in range(1000)]
    assert extras[:400] == pytest.approx([0.45] * 400)
    assert sorted(set(extras)) == pytest.approx(np.arange(10) * 0.05) and extras[-1] == 0
    assert extras == sorted(extras, reverse=True)
    source = build_run_spec(config, 1, torch.device("cpu")).samples()
    for extra in (0, 0.45):
        batch = source.read(Request(0, 0, 64, extra_masking=extra))
        assert (batch.labels >= 0).sum() / batch.lengths.sum() == pytest.approx(
            0.15 + extra, abs=0.03
        )


def test_it_resumes_exactly_and_keeps_its_rate_when_made_longer(train, assets, run, tmp_path):
    options = FAST | {"config_file": assets / "modern.json", "train_batch_size": 2}
    options |= {"max_steps": 4000, "cooldown_steps": 2, "warmup_steps": 2, "steps_this_run": 8}
    train(**options, output_dir=tmp_path / "whole").succeeds()
    train(**options | {"steps_this_run": 4}).succeeds()
    train(**options).succeeds()
    assert_same_run(run, tmp_path / "whole")
    rate = snapshot(run).settings["learning_rate"]
    train(**options | {"max_steps": 400_000, "steps_this_run": 9}).succeeds()
    assert 0 < rows(run)[-1]["learning_rate"] == rate < 0.02


def test_no_recipe_trains_as_fast_does_and_an_extended_run_as_a_long_one(
    train, assets, run, tmp_path
):
    options = FAST | {"config_file": assets / "modern.json", "warmup_steps": 1, "max_steps": 24}
    train(**options, output_dir=tmp_path / "long").succeeds()
    options |= {"recipe": None}
    job = train(**options | {"max_steps": 12}, steps_this_run=4).succeeds()
    high, low = map(int, re.search(r"(\d+)% masked, falling to (\d+)%", job.output).groups())
    assert high - low == 45 and low == pytest.approx(15, abs=2)  # The rows are few and short.
    train(**options).succeeds()
    assert_identical(weights(run), weights(tmp_path / "long"))


@pytest.mark.parametrize(("teams", "lr", "momentum"), [(1, 1, 0), (2, 2**0.5, 0), (9, 1.5, 0.5)])
def test_slow_links_outer_step_makes_up_for_averaging(teams, lr, momentum):
    config = parse_train_config(["--recipe=slow-link", "--text=a", "--output_dir=b"], print)
    assert config.diloco.outer_settings(teams) == pytest.approx((lr, momentum))

"""Options for each way of training, and how two runs are compared."""

import pytest
import reference
import torch
from harness import flags, flat, rows, snapshot, weights

from codistill.checkpoint.names import to_transformers
from codistill.cli.train import parse_train_config
from codistill.data.loader import Request
from codistill.data.seeds import derive_seed
from codistill.spec.run import build_run_spec

SWAP = {"online_distillation": "original", "burnin_steps": 2, "distillation_steps": 3}
LOGIT = {"online_distillation": "logit", "burnin_steps": 2}
OVERLAP = SWAP | {"online_distillation": "overlap", "distillation_steps": 2, "swap_delay": 1}
OVERLAP |= {"distillation_loss": "reverse_kl"}
TOP_K = LOGIT | {"logit_payload": "topk", "logit_payload_size": 5}
ADAM = {"optimizer": "adam", "learning_rate": 0.003}


def assert_close(ours, theirs):
    # The key bias has no true gradient, and Adam magnifies the rounding noise in its place.
    names = [name for name in ours if not name.endswith("key.bias")]
    torch.testing.assert_close(
        {n: ours[n].float() for n in names},
        {n: theirs[n].float() for n in names},
        atol=1e-4,
        rtol=0,
    )


def assert_follows_the_equations(train, run, ranks, options, teacher=None):
    options = options | {"max_steps": 7}
    parsed = parse_train_config(flags(**options, output_dir=run))
    spec = build_run_spec(parsed, ranks, torch.device("cpu"))
    job = train(ranks, **options)

    def batch_of(stream, step):
        return spec.samples().read(Request(derive_seed(42, "data", 1, stream), 12 * step, 12))

    ours = [spec.models.starting(parsed, spec.resume, team) for team in parsed.job_teams]
    starts = [model.state_dict() for model in ours]
    models = [reference.transformers_model(m.config, m.state_dict()).double() for m in ours]
    losses = reference.codistil(models, batch_of, flat(spec.config), teacher)
    job.succeeds()
    for team, model in enumerate(models):
        assert_close(to_transformers(weights(run, team), ours[team].config), model.state_dict())
        assert [row["loss"] for row in rows(run, team)] == pytest.approx(losses[team], rel=1e-4)
        assert (
            weights(run, team)["words.weight"] - starts[team]["words.weight"]
        ).abs().max() > 5e-3


TP, FSDP = {"tensor_parallel_size": 2}, {"fsdp": True}
TP_ALL = TP | {"tensor_parallel": "all"}
SAMPLED = LOGIT | {"logit_payload": "sampled", "distillation_temperature": 2}


def assert_same_to_rounding(run, expected):
    for team in range(snapshot(expected).num_teams):
        assert_close(weights(run, team), weights(expected, team))
        # Adam's update hides the gradients' scale, but its moments do not.
        states = [snapshot(each).read(team, "state") for each in (run, expected)]
        moments = [{k: v for k, v in state.items() if "exp_avg." in k} for state in states]
        torch.testing.assert_close(*moments, atol=2e-5, rtol=2e-3)
        for ours, theirs in zip(rows(run, team, "step"), rows(expected, team, "step"), strict=True):
            compared = [name for name in theirs if name.endswith(("loss", "accuracy"))]
            # A small divergence is the difference of two large numbers, and has their rounding.
            expected_values = pytest.approx([theirs[n] for n in compared], rel=1e-4, abs=2e-6)
            assert [ours[n] for n in compared] == expected_values

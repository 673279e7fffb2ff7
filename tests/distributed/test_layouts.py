"""Sharding a team's model changes its results only by rounding."""

import pytest
import torch
from harness import assert_same_run
from modes import (
    ADAM,
    FSDP,
    LOGIT,
    OVERLAP,
    SAMPLED,
    SWAP,
    TOP_K,
    TP,
    assert_same_to_rounding,
)

from codistill.distributed.dtensor import local
from codistill.parallel import gradients
from codistill.training.loop import Trainer


@pytest.mark.parametrize(
    ("ranks", "config", "options", "layouts"),
    [
        (4, "classic", {"max_grad_norm": 0}, [TP, FSDP, TP | FSDP]),
        (3, "classic", {"gradient_accumulation_steps": 2}, [{"tensor_parallel_size": 3}, FSDP]),
        (2, "modern", ADAM | {"checkpoint_activations": True}, [TP, FSDP]),
        (2, "classic", {"disable_weight_tying": True, "max_grad_norm": 0.1}, [TP, FSDP]),
        (6, "classic", SWAP | {"num_teams": 3}, [TP]),
        (4, "classic", OVERLAP | {"swap_precision": "fp32"}, [TP, FSDP]),
        (4, "classic", LOGIT, [TP | FSDP]),
        (4, "classic", TOP_K, [TP]),
        (4, "classic", SAMPLED, [TP]),
    ],
)
@pytest.mark.slow
def test_each_layout_matches_the_unsharded_run(
    train, tmp_path, assets, ranks, config, options, layouts
):
    options = options | {"config_file": assets / f"{config}.json"}
    options |= {"eval_steps": 4, "eval_batch_size": 7}
    train(ranks, output_dir=tmp_path / "plain", **options).succeeds()
    for n, layout in enumerate(layouts):
        job = train(ranks, output_dir=tmp_path / str(n), **options, **layout).succeeds()
        assert "Warning" not in job.output
        assert_same_to_rounding(tmp_path / str(n), tmp_path / "plain")


@pytest.mark.slow
def test_a_snapshot_moves_between_layouts_with_a_swap_in_flight(train, run, tmp_path, assets):
    options = OVERLAP | {"swap_precision": "fp32", "config_file": assets / "exact.json"}
    train(2, output_dir=tmp_path / "plain", diloco_steps=4, **options).succeeds()
    for ranks, stop, layout in [(4, 2, TP), (6, 3, FSDP), (2, 4, {}), (4, 6, TP | FSDP)]:
        train(ranks, steps_this_run=stop, diloco_steps=4, **options, **layout).succeeds()
    assert_same_to_rounding(run, tmp_path / "plain")


def print_share_held(rank):
    def train(self, inner=Trainer.train):
        end = inner(self)
        held = self.train_module.model.state_dict() | self.train_module.optimizer.state_dict()
        names = [name for name in held if "words" in name], held
        for chosen in ([held[name] for name in each] for each in names):
            share = sum(local(t).numel() for t in chosen) / sum(t.numel() for t in chosen)
            print(f"holds {share:.1f}", flush=True)
        return end

    Trainer.train = train


@pytest.mark.parametrize(("layout", "shares"), [(TP, "0.5\nholds 0.9"), (FSDP, "0.5\nholds 0.5")])
def test_a_rank_holds_only_its_share(train, layout, shares):
    job = train(2, hook=print_share_held, max_steps=2, **layout).succeeds()
    assert all(f"holds {shares}" in output for output in job.outputs)


def small_buckets(rank):
    """Each layer's matrices leave by themselves, and say so."""
    gradients.BUCKET_ELEMENTS = 1

    def start(self, tensors, inner=gradients.GradientReducer._start):
        print(f"reducing {'early' if torch._C._current_graph_task_id() >= 0 else 'last'}")
        inner(self, tensors)

    gradients.GradientReducer._start = start


@pytest.mark.parametrize("config", ["classic", "modern"])
def test_gradients_that_leave_during_the_backward_pass_are_complete(
    train, run, tmp_path, assets, config
):
    options = {"config_file": assets / f"{config}.json", "gradient_accumulation_steps": 2}
    options["checkpoint_activations"] = config == "classic"
    train(2, output_dir=tmp_path / "at-the-end", **options).succeeds()
    output = train(2, hook=small_buckets, **options).succeeds().outputs[0]
    assert output.count("reducing early") == 2 * output.count("reducing last") == 12
    assert_same_run(run, tmp_path / "at-the-end")

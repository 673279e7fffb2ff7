"""torch's fused Adam kernel, for the optimizers that build on it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


def adam_step(
    optimizer: Any,
    moved: list[Tensor],
    weights: list[Any],
    group: dict,
    lr: float,
    weight_decay: float = 0.0,
) -> None:
    """Advance the moments of `weights`, and apply the resulting AdamW step to `moved`."""
    states = [optimizer.state[weight] for weight in weights]
    for weight, state in zip(weights, states, strict=True):
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
    adam(
        moved,
        [weight.grad for weight in weights],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
        fused=True,
        grad_scale=optimizer.grad_scale,
        found_inf=optimizer.found_inf,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=lr,
        weight_decay=weight_decay,
        decoupled_weight_decay=bool(weight_decay),
        eps=group["eps"],
        maximize=False,
    )

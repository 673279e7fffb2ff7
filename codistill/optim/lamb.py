"""LAMB, with the maths of apex's FusedLAMB, on torch's fused Adam kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from codistill.optim.norms import Norms

# Elements updated together. This bounds the scratch memory, and on a CPU keeps it in cache.
_CPU_BUCKET = 1 << 20
_ACCELERATOR_BUCKET = 1 << 26


class Lamb(torch.optim.Optimizer):
    """`w -= lr × (‖w‖ / ‖u‖) × u`, where u is Adam's update plus the weight decay.

    As in FusedLAMB, the ratio is taken for each tensor, and is 1 when either norm is zero or,
    unless it `always_trusts`, in groups without decay. As in torch's fused optimizers, gradients
    are first divided by `grad_scale`, and nothing changes if `found_inf` is 1.
    """

    _step_supports_amp_scaling = True
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float],
        eps: float = 1e-6,
        norms: Norms | None = None,
        always_trusts: bool = False,
    ) -> None:
        self.norms, self.always_trusts = norms or Norms(), always_trusts
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not group["weight_decay"] and not self.always_trusts:
                self._adam(weights, weights, group, group["lr"])
                continue
            for bucket in _buckets(weights, self.norms):
                # An Adam step of size 1, taken from -decay × w, arrives at -u.
                updates = torch._foreach_mul(bucket, -group["weight_decay"])
                self._adam(list(updates), bucket, group, 1.0)
                norms = torch.stack(torch._foreach_norm([*bucket, *updates])).view(2, -1)
                norms = self.norms.whole(norms, bucket)
                lrs = torch.where((norms > 0).all(0), norms[0] / norms[1], 1.0) * group["lr"]
                if self.found_inf is not None:
                    lrs *= 1 - self.found_inf
                for weight, update, lr in zip(bucket, updates, lrs, strict=True):
                    weight.addcmul_(update, lr)

    def _adam(self, moved: list[Tensor], weights: list[Any], group: dict, lr: float) -> None:
        """Advance the moments of `weights`, and apply the resulting step to `moved`."""
        states = [self.state[weight] for weight in weights]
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
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=lr,
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
        )


def _buckets(weights: list[Tensor], norms: Norms) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for weight in weights:
        bucket.append(weight)
        size += norms.size(weight)
        if size >= (_CPU_BUCKET if weight.is_cpu else _ACCELERATOR_BUCKET):
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket

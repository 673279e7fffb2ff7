"""LAMB, with the maths of apex's FusedLAMB, on torch's fused Adam kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from codistill.optim.adam import adam_step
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
                adam_step(self, weights, weights, group, group["lr"])
                continue
            for bucket in _buckets(weights, self.norms):
                # An Adam step of size 1, taken from -decay × w, arrives at -u.
                updates = torch._foreach_mul(bucket, -group["weight_decay"])
                adam_step(self, list(updates), bucket, group, 1.0)
                norms = torch.stack(torch._foreach_norm([*bucket, *updates])).view(2, -1)
                norms = self.norms.whole(norms, bucket)
                lrs = torch.where((norms > 0).all(0), norms[0] / norms[1], 1.0) * group["lr"]
                if self.found_inf is not None:
                    lrs *= 1 - self.found_inf
                for weight, update, lr in zip(bucket, updates, lrs, strict=True):
                    weight.addcmul_(update, lr)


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

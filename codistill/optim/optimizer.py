"""One update: unscale, clip, skip if not finite, and step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from codistill.distributed.dtensor import local, part_for, sharded_like
from codistill.optim.config import OptimizerConfig
from codistill.optim.norms import Norms, ShardedNorms

OptimizerFactory = Callable[..., torch.optim.Optimizer]
"""Takes the parameter groups, and the keywords `norms`, `lr` and `betas`."""
States = dict[Tensor, dict[str, Tensor]]


class Optimizer:
    """Any torch optimizer, with clipping, loss scaling, and a saved form that suits any layout.

    Of a weight that is sharded over the `team`, the inner optimizer sees only this rank's part.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        factory: OptimizerFactory,
        config: OptimizerConfig,
        team: ProcessGroup | None = None,
        hidden: Sequence[str] = (),
    ) -> None:
        """The matrices named as `hidden` get a group of their own, which lists their `wholes`."""
        self.weights, self.max_norm = weights, config.max_grad_norm
        self.parts = {n: local(w.data) if isinstance(w, DTensor) else w for n, w in weights.items()}
        self.sharded = [name for name in weights if isinstance(weights[name], DTensor)]
        self.norms = Norms()
        if self.sharded and team:
            self.norms = ShardedNorms({self.parts[name]: weights[name] for name in weights}, team)
        matrices = [w for name, w in self.parts.items() if w.ndim > 1 and name not in hidden]
        vectors = [weight for weight in self.parts.values() if weight.ndim == 1]
        # The optimizers multiply the decay by the rate, so this keeps the decay as it was.
        scale = config.embedding_lr_scale if hidden else 1.0
        groups = [
            {"params": matrices, "lr_scale": scale, "weight_decay": config.weight_decay / scale},
            {"params": vectors, "weight_decay": 0.0},  # Biases and LayerNorm.
        ]
        if hidden:
            parts, wholes = ([each[name] for name in hidden] for each in (self.parts, weights))
            groups.append({"params": parts, "wholes": wholes, "weight_decay": config.weight_decay})
        betas = config.beta1, config.beta2
        self.inner: Any = factory(groups, norms=self.norms, lr=0.0, betas=betas)

    @torch.no_grad()
    def step(self, lr: float, loss_scale: Tensor) -> Tensor:
        """Apply and clear the gradients, and return their norm. Unless finite, they go unused."""
        for name in self.sharded:  # FSDP may move a part when it first runs.
            weight, part = self.weights[name], self.parts[name]
            assert weight.grad is not None
            part.data, part.grad, weight.grad = local(weight.data), local(weight.grad), None
        moved = [part for part in self.parts.values() if part.grad is not None]
        gradients: list[Any] = [part.grad for part in moved]
        norms = self.norms.whole(_norms(gradients), moved)
        skipped = ~(norm := norms.norm()).isfinite()
        divisor = torch.maximum(loss_scale, norm / self.max_norm) if self.max_norm else loss_scale
        if self.max_norm and getattr(self.inner, "clips_each_tensor", False):
            torch._foreach_div_(
                gradients, torch.maximum(loss_scale, norms / self.max_norm).unbind()
            )
            divisor = torch.ones_like(divisor)
        for group in self.inner.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        if getattr(self.inner, "_step_supports_amp_scaling", False):  # As torch's GradScaler asks.
            # The fused kernels divide and skip as they go: no extra pass, and no host sync.
            self.inner.grad_scale, self.inner.found_inf = divisor, skipped.float()
            self.inner.step()
        elif not skipped:
            torch._foreach_div_(gradients, divisor)
            self.inner.step()
        self.inner.zero_grad()
        return norm / loss_scale

    def state_dict(self) -> dict[str, Tensor]:
        """`step`, the count of updates, and each parameter's other state as `KEY.NAME`."""
        saved, states = {}, self._completed(self.inner.state)
        for name, part in self.parts.items():
            for key, value in states[part].items():
                if key != "step":
                    alike = value.shape == part.shape
                    saved[f"{key}.{name}"] = sharded_like(
                        value, self.weights[name] if alike else part
                    )
        steps = [own["step"].float() for own in self.inner.state.values() if "step" in own]
        return saved | ({"step": steps[0]} if steps else {})

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """A parameter with no saved state, such as a new projection, starts from zeros."""
        states: States = {part: {} for part in self.parts.values()}
        for entry, value in saved.items():
            key, _, name = entry.partition(".")
            if (weight := self.weights.get(name)) is not None:
                part = part_for(weight, value) if value.shape == weight.shape else value
                states[self.parts[name]][key] = part.to(weight.device, copy=True).contiguous()
        for part, own in self._completed(states).items():
            if "step" in saved:
                own["step"] = saved["step"].to(part.device, copy=True)
            self.inner.state[part] = own

    def _completed(self, states: States) -> States:
        """With zeros for each parameter that has had no gradient, where its group has state."""
        completed = {}
        for group in self.inner.param_groups:
            keys = {key for part in group["params"] for key in states.get(part, ())} - {"step"}
            for part in group["params"]:
                completed[part] = states.get(part) or {key: torch.zeros_like(part) for key in keys}
        return completed


def _norms(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_cpu:
        return torch.stack(torch._foreach_norm(tensors))
    # BLAS does this several times faster than torch's CPU norm.
    return torch.stack([t.view(-1).dot(t.view(-1)) for t in tensors]).sqrt()

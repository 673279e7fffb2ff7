"""One update: unscale, clip, skip if not finite, and step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from codistill.errors import InputError
from codistill.sharding import local, part_for, sharded_like
from codistill.training.lamb import Lamb
from codistill.training.norms import Norms, ShardedNorms
from codistill.training.options import TrainOptions

_MOMENTS = ("exp_avg", "exp_avg_sq")
# BertAdam has no bias correction, and after this many updates neither has AdamW.
_UNCORRECTED = 1e9


class Optimizer:
    """LAMB or AdamW, ours or apex's, behind one interface and one saved form.

    Of a weight that is sharded over the `team`, the inner optimizer sees only this rank's part.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], options: TrainOptions, team: ProcessGroup | None = None
    ) -> None:
        self.weights = weights
        self.parts = {n: local(w.data) if isinstance(w, DTensor) else w for n, w in weights.items()}
        self.sharded = [name for name in weights if isinstance(weights[name], DTensor)]
        self.norms = Norms()
        if self.sharded and team:
            self.norms = ShardedNorms({self.parts[name]: weights[name] for name in weights}, team)
        self.max_norm = options.max_grad_norm
        self.apex, self.bert_adam = options.apex, options.optimizer == "bert_adam"
        matrices = [weight for weight in self.parts.values() if weight.ndim > 1]
        vectors = [weight for weight in self.parts.values() if weight.ndim == 1]
        groups = [
            {"params": matrices, "weight_decay": options.weight_decay_rate},
            {"params": vectors, "weight_decay": 0.0},  # Biases and LayerNorm.
        ]
        common: dict[str, Any] = {"lr": 0.0, "betas": (options.beta1, options.beta2)}
        self.inner: Any
        if self.apex and options.optimizer == "lamb":
            # Gradients arrive clipped, so its own clipping is put out of reach.
            self.inner = import_apex().FusedLAMB(groups, eps=1e-6, max_grad_norm=1e30, **common)
        elif self.apex:
            self.inner = import_apex().FusedAdam(groups, eps=1e-8, adam_w_mode=True, **common)
        elif options.optimizer.endswith("lamb"):
            always = options.optimizer == "bert_lamb"
            self.inner = Lamb(groups, norms=self.norms, always_trusts=always, **common)
        else:
            eps = 1e-6 if self.bert_adam else 1e-8
            self.inner = torch.optim.AdamW(groups, eps=eps, fused=True, **common)
        if self.bert_adam:
            self.load_state_dict({})

    @torch.no_grad()
    def step(self, rate: float, loss_scale: Tensor) -> Tensor:
        """Apply and clear the gradients. Returns whether they were not finite, and so unused."""
        for name in self.sharded:  # FSDP may move a part when it first runs.
            weight, part = self.weights[name], self.parts[name]
            assert weight.grad is not None
            part.data, part.grad, weight.grad = local(weight.data), local(weight.grad), None
        moved = [part for part in self.parts.values() if part.grad is not None]
        gradients: list[Any] = [part.grad for part in moved]
        norms = self.norms.whole(_norms(gradients), moved)
        skipped = ~(norm := norms.norm()).isfinite()
        divisor = torch.maximum(loss_scale, norm / self.max_norm) if self.max_norm else loss_scale
        if self.bert_adam and self.max_norm:  # It clips each tensor by itself.
            torch._foreach_div_(
                gradients, torch.maximum(loss_scale, norms / self.max_norm).unbind()
            )
            divisor = torch.ones_like(divisor)
        for group in self.inner.param_groups:
            group["lr"] = rate
        if not self.apex:
            # The fused kernels divide and skip as they go: no extra pass, and no host sync.
            self.inner.grad_scale, self.inner.found_inf = divisor, skipped.float()
            self.inner.step()
        elif not skipped:
            torch._foreach_div_(gradients, divisor)
            self.inner.step()
        self.inner.zero_grad()
        return skipped

    def state_dict(self) -> dict[str, Tensor]:
        """The count of updates, and each parameter's moments under its own name."""
        states = {name: self.inner.state.get(part) for name, part in self.parts.items()}
        if not all(states.values()):
            return {}
        counter = self.inner.param_groups[0] if self.apex else next(iter(states.values()))
        moments = {
            f"{key}.{name}": sharded_like(states[name][key], self.weights[name])
            for name in states
            for key in _MOMENTS
        }
        return {"step": torch.as_tensor(counter["step"], dtype=torch.float32)} | moments

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        step = torch.tensor(_UNCORRECTED) if self.bert_adam else state["step"]
        for name, weight in self.weights.items():
            part = self.parts[name]
            own = self.inner.state[part] = {key: torch.zeros_like(part) for key in _MOMENTS}
            for key in _MOMENTS:
                if f"{key}.{name}" in state:  # A teacher's projection may be new.
                    own[key].copy_(part_for(weight, state[f"{key}.{name}"]))
            own["step"] = step.to(weight.device, copy=True)
        if self.apex:  # apex counts in the group, not in each parameter's state.
            for group in self.inner.param_groups:
                group["step"] = int(state["step"])


def _norms(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_cpu:
        return torch.stack(torch._foreach_norm(tensors))
    # BLAS does this several times faster than torch's CPU norm.
    return torch.stack([t.view(-1).dot(t.view(-1)) for t in tensors]).sqrt()


def import_apex() -> Any:
    try:
        import amp_C  # type: ignore[import-not-found]  # noqa: F401  (apex's CUDA kernels)
        from apex import optimizers
    except ImportError as error:
        raise InputError(
            f"--apex needs NVIDIA's apex, built with its CUDA extensions ({error}); "
            "leave the flag out to use the built-in optimizers, which do the same maths"
        ) from error
    return optimizers

"""The optimizers of Google's BERT code, and apex's."""

from typing import Any

import torch

from codistill.errors import InputError


class BertAdam(torch.optim.AdamW):
    """AdamW with no bias correction, in which each tensor's gradient is clipped by itself."""

    clips_each_tensor = True

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, eps=1e-6, fused=True, **defaults)
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self.state[weight] = moments | {"step": torch.zeros((), device=weight.device)}

    def step(self) -> None:  # type: ignore[override]
        # After this many updates, AdamW has no bias correction either.
        torch._foreach_clamp_min_([state["step"] for state in self.state.values()], 1e9)
        super().step()


def apex_optimizer(name: str, groups: list[dict], **defaults: Any) -> torch.optim.Optimizer:
    groups = [group | {"step": 0} for group in groups]  # apex counts its updates here.
    if name == "lamb":  # Gradients arrive clipped, so its own clipping is put out of reach.
        return import_apex().FusedLAMB(groups, eps=1e-6, max_grad_norm=1e30, **defaults)
    return import_apex().FusedAdam(groups, eps=1e-8, adam_w_mode=True, **defaults)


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

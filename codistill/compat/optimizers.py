"""The Adam of Google's BERT code."""

from typing import Any

import torch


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

"""Adds up steps on the device, and turns them into a training row when one is due."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from codistill.training.learner import StepResult


class Meter:
    def __init__(self, device: torch.device, has_nsp: bool, distillation_weight: float) -> None:
        self.has_nsp, self.weight = has_nsp, distillation_weight
        # Since the last row: the three losses, and the steps in which they were finite.
        self.window = torch.zeros(4, dtype=torch.float64, device=device)
        # Since the run began: tokens, bytes sent and steps skipped.
        self.totals = torch.zeros(3, dtype=torch.float64, device=device)
        self._start_clock(elapsed=0.0)

    def _start_clock(self, elapsed: float) -> None:
        self.origin = time.monotonic() - elapsed
        self.last_time, self.last_tokens = elapsed, self.totals[0].item()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.origin

    def add(self, result: StepResult) -> None:
        losses = torch.stack((*result[:3], torch.ones_like(result.mlm_loss)))
        self.window += torch.where(losses.isfinite().all(), losses, 0)
        self.totals += torch.stack([value.double() for value in result[3:]])

    def row(self) -> dict[str, float]:
        """Means since the last row. This waits for the device."""
        mlm, nsp, distillation = (self.window[:3] / self.window[3]).tolist()
        tokens, sent, skipped = self.totals.tolist()
        self.window.zero_()
        elapsed = self.elapsed
        speed = (tokens - self.last_tokens) / (elapsed - self.last_time)
        self.last_time, self.last_tokens = elapsed, tokens
        return {
            "loss": mlm + nsp + self.weight * distillation,
            "mlm_loss": mlm,
            **({"nsp_loss": nsp} if self.has_nsp else {}),
            "distillation_loss": distillation,
            "tokens_per_second": speed,
            "elapsed_seconds": elapsed,
            "cross_team_bytes": int(sent),
            "skipped_steps": int(skipped),
        }

    def state_dict(self) -> dict[str, Tensor]:
        elapsed = torch.tensor(self.elapsed, dtype=torch.float64)
        return {"meter.window": self.window, "meter.totals": self.totals, "meter.elapsed": elapsed}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.window.copy_(state["meter.window"])
        self.totals.copy_(state["meter.totals"])
        self._start_clock(float(state["meter.elapsed"]))

"""Adds up steps on the device, and turns them into a training row when one is due."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from codistill.metrics.timers import Timers

LOSSES = ("mlm_loss", "nsp_loss", "peer_loss", "teacher_loss", "hidden_loss", "task_loss")


class StepResult(NamedTuple):
    """Figures for the whole team. They stay on the device."""

    losses: Tensor
    """In the order of `LOSSES`, before their weights."""
    grad_norm: Tensor
    tokens: Tensor
    bytes_sent: Tensor
    ideal_seconds: float = 0.0
    """What this rank's products would take at its device's peak, if that is known."""


class Meter:
    def __init__(self, device: torch.device, weights: Mapping[str, float], timers: Timers) -> None:
        """`weights` has the losses to report, and their factors in the total."""
        self.weights, self.timers, self.grad_norm = weights, timers, torch.zeros(())
        # Since the last row: the losses, and the steps in which they were finite.
        self.window = torch.zeros(len(LOSSES) + 1, dtype=torch.float64, device=device)
        # Since the run began: tokens, bytes sent and steps skipped.
        self.totals = torch.zeros(3, dtype=torch.float64, device=device)
        self.ideal_seconds = 0.0
        self._start_clock(elapsed=0.0)

    def _start_clock(self, elapsed: float) -> None:
        self.origin = time.monotonic() - elapsed
        self.last_time, self.last_tokens = elapsed, self.totals[0].item()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.origin

    def add(self, result: StepResult) -> None:
        losses = torch.cat((result.losses, result.losses.new_ones(1)))
        self.window += torch.where(losses.isfinite().all(), losses, 0)
        self.totals += torch.stack((result.tokens, result.bytes_sent, ~result.grad_norm.isfinite()))
        self.ideal_seconds += result.ideal_seconds
        self.grad_norm = result.grad_norm

    def row(self) -> dict[str, float]:
        """Means since the last row. This waits for the device."""
        means = dict(zip(LOSSES, (self.window[:-1] / self.window[-1]).tolist(), strict=True))
        tokens, sent, skipped = self.totals.tolist()
        self.window.zero_()
        elapsed = self.elapsed
        speed = (tokens - self.last_tokens) / (elapsed - self.last_time)
        mfu, self.ideal_seconds = self.ideal_seconds / (elapsed - self.last_time), 0.0
        self.last_time, self.last_tokens = elapsed, tokens
        return {
            "loss": sum(weight * means[name] for name, weight in self.weights.items()),
            **{name: means[name] for name in self.weights if name != "peer_loss"},
            "distillation_loss": means["peer_loss"] + means["teacher_loss"],
            "grad_norm": self.grad_norm.item(),
            "tokens_seen": int(tokens),
            "tokens_per_second": speed,
            **({"mfu": mfu} if mfu else {}),
            "elapsed_seconds": elapsed,
            **{f"{part}_seconds": round(spent, 4) for part, spent in self.timers.seconds.items()},
            "cross_team_bytes": int(sent),
            "skipped_steps": int(skipped),
        }

    def state_dict(self) -> dict[str, Tensor]:
        times = {"elapsed": self.elapsed} | {
            f"seconds.{k}": v for k, v in self.timers.seconds.items()
        }
        state = {name: torch.tensor(value, dtype=torch.float64) for name, value in times.items()}
        state |= {"window": self.window, "totals": self.totals}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        saved = state["window"]  # It may hold only the first few of the losses.
        self.window[: len(saved) - 1], self.window[-1] = saved[:-1], saved[-1]
        self.totals.copy_(state["totals"])
        for part in self.timers.seconds:
            self.timers.seconds[part] = float(state.get(f"seconds.{part}", 0))
        self._start_clock(float(state["elapsed"]))

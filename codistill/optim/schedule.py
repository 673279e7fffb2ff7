"""The learning rate."""

from dataclasses import dataclass
from typing import Self

from codistill.optim.config import ScheduleConfig

_HIGHEST_RATE = 0.02
_ADAM_SHARE = 1 / 3
"""At the full rate AdamW learns little more than word frequencies."""


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then polynomial decay to zero at `steps`.

    With a `cooldown_start` the rate stays at its peak until then.
    """

    peak: float
    steps: int
    warmup: float
    power: float
    continuous: bool
    """Whether the decay starts from the peak, or joins a curve that started at step 0."""
    offset: int = 0
    """The first update's place on the curve."""
    warmup_start: float = 0.0
    cooldown_start: int | None = None

    @classmethod
    def from_config(cls, config: ScheduleConfig, linear: bool) -> Self:
        """By default the decay is `linear` from the peak, or else a square root from step 0."""
        flat = config.flat_steps
        linear |= flat is not None
        power = (1.0 if linear else 0.5) if config.lr_decay_power is None else config.lr_decay_power
        steps = config.lr_decay_steps or config.max_steps
        warmup = config.warmup_steps / steps or config.warmup_proportion
        start = config.lr_step_offset, config.start_warmup_step
        return cls(
            float(config.learning_rate),
            steps,
            warmup,
            power,
            linear,
            *start,
            None if flat is None else flat.stop - 1,
        )

    def __call__(self, completed: int) -> float:
        """The rate for the update that follows `completed` steps of the phase."""
        step = completed + self.offset
        warmed = max(0.0, step - self.warmup_start) / self.steps
        if warmed < self.warmup:
            return self.peak * warmed / self.warmup
        span = 1 - self.warmup - self.warmup_start / self.steps if self.continuous else 1
        left = 1 - step / self.steps
        if self.cooldown_start is not None:
            span = max(left, min(span, 1 - self.cooldown_start / self.steps))
        return self.peak * (left / span if left > 0 and span > 0 else 0.0) ** self.power


def auto_learning_rate(
    optimizer: str, width: int, post_norm_layers: int, batch_tokens: float, steps: int
) -> float:
    """For training from scratch. With Muon it beat half and twice itself at widths 64 to 512."""
    rate = 0.012 * (width / 64) ** -0.75 * (batch_tokens / 1024) ** 0.2 * (steps / 1000) ** -0.35
    rate = min(rate, _HIGHEST_RATE) * (_ADAM_SHARE if optimizer.endswith("adam") else 1)
    if post_norm_layers and not optimizer.endswith("lamb"):  # At the full rate they collapse.
        rate /= (2 * post_norm_layers) ** 0.5
    return float(f"{rate:.2g}")

"""The learning rate."""

from dataclasses import dataclass
from typing import Self

from codistill.training.options import TrainOptions


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then polynomial decay to zero at `steps`."""

    peak: float
    steps: int
    warmup: float
    power: float
    continuous: bool
    """Whether the decay starts from the peak, or joins a curve that started at step 0."""
    offset: int = 0
    """The first update's place on the curve."""
    warmup_start: float = 0.0

    @classmethod
    def from_options(cls, options: TrainOptions) -> Self:
        """Each optimizer keeps the curve that it has in older BERT trainers."""
        adam = options.optimizer.endswith("adam")
        power = options.lr_decay_power
        if power is None:
            power = 1.0 if adam else 0.5
        steps = options.lr_decay_steps or options.max_steps
        warmup = options.warmup_steps / steps or options.warmup_proportion
        start = options.lr_step_offset, options.start_warmup_step
        return cls(options.learning_rate, steps, warmup, power, adam, *start)

    def __call__(self, completed: int) -> float:
        """The rate for the update that follows `completed` steps of the phase."""
        step = completed + self.offset
        warmed = max(0.0, step - self.warmup_start) / self.steps
        if warmed < self.warmup:
            return self.peak * warmed / self.warmup
        span = 1 - self.warmup - self.warmup_start / self.steps if self.continuous else 1
        left = 1 - step / self.steps
        return self.peak * (left / span if left > 0 and span > 0 else 0.0) ** self.power

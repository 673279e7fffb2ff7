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

    @classmethod
    def from_options(cls, options: TrainOptions) -> Self:
        """Each optimizer keeps the curve that it has in older BERT trainers."""
        adam = options.optimizer == "adam"
        power = options.lr_decay_power
        if power is None:
            power = 1.0 if adam else 0.5
        return cls(options.learning_rate, options.max_steps, options.warmup_proportion, power, adam)

    def __call__(self, completed: int) -> float:
        """The rate for the update that follows `completed` steps of the phase."""
        progress = completed / self.steps
        if progress < self.warmup:
            return self.peak * progress / self.warmup
        span = 1 - self.warmup if self.continuous else 1
        return self.peak * ((1 - progress) / span) ** self.power

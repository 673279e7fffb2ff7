"""The options of a run's logs."""

from dataclasses import dataclass
from typing import Literal

from codistill.options.fields import free


@dataclass(frozen=True, kw_only=True)
class MetricsConfig:
    """Logging"""

    log_freq: int = free("the steps between rows of metrics", 50, least=1, kept=True)
    report_to: tuple[Literal["wandb", "mlflow", "tensorboard"], ...] = free(
        "the trackers that also get each row", (), repeats=True
    )
    disable_progress_bar: bool = free("print plain lines on a terminal too", False)

    @property
    def services(self) -> list[str]:
        return sorted(set(self.report_to))

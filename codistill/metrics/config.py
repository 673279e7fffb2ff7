"""The options of a run's logs."""

from dataclasses import dataclass

from codistill.utils.options import free


@dataclass(frozen=True, kw_only=True)
class MetricsConfig:
    """Logging"""

    log_freq: int = free("the steps between rows of metrics", 50, least=1)
    tensorboard: bool = free("also write events to OUTPUT_DIR/tensorboard", False)
    disable_progress_bar: bool = free("print plain lines on a terminal too", False)

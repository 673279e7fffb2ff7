"""Metrics as TensorBoard events."""

from pathlib import Path
from typing import Any

from codistill.errors import InputError
from codistill.metrics.sinks import MetricsSink, Row


def import_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError(
            "--report_to tensorboard needs the tensorboard package; install it"
        ) from error
    return SummaryWriter


class TensorBoardSink(MetricsSink):
    def __init__(self, run: Path, team: int, step: int) -> None:
        events = run / "tensorboard" / f"team.{team}"
        self.writer = import_tensorboard()(events, purge_step=step + 1)

    def write(self, step: int, row: Row) -> None:
        for name, value in row.items():
            self.writer.add_scalar(name, value, step)

    def close(self, step: int) -> None:
        self.writer.close()

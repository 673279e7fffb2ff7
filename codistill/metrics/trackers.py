"""Metrics in a tracker that may be slow or down, and so is spoken to from another process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from codistill.distributed.host import child_environment
from codistill.errors import InputError, logger
from codistill.metrics import upload
from codistill.metrics.config import MetricsConfig
from codistill.metrics.jsonl import metrics_path
from codistill.metrics.sinks import MetricsSink, Row

_MOST_PATIENCE = 20.0


def check_trackers(config: MetricsConfig) -> None:
    """This asks nothing of any server."""
    for name in config.services:
        # A folder of logs named wandb would pass for a package, but it has no origin.
        if not getattr(find_spec(name), "origin", None):
            raise InputError(
                f"--report_to {name} needs the {name} extra; install codistill[{name}]"
            )
    if "mlflow" in config.services and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError("--report_to mlflow needs the server's address in MLFLOW_TRACKING_URI")


class TrackerSink(MetricsSink):
    """Its process follows the team's metrics file, so make this after the `JsonLinesSink`.

    `timeout` is the job's. A quarter of it is the most that `close` waits.
    """

    def __init__(
        self, name: str, run: Path, team: int, options: dict[str, Any], timeout: float
    ) -> None:
        self.label = f"team {team}'s --report_to {name}"
        self.patience = min(_MOST_PATIENCE, timeout / 4)
        self.job = job = upload.Job(name, str(run.absolute()), team, options, self.patience)
        progress = job.progress()
        # Rows that a resumed job has dropped will come again, perhaps with other values.
        job.save(progress._replace(rows=min(progress.rows, _count_rows(run, team))))
        self.process = subprocess.Popen(
            [sys.executable, "-m", upload.__name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A library's own messages may quote credentials.
            env=child_environment(),
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.orders, self.notices = self.process.stdin, self.process.stdout
        os.set_blocking(self.notices.fileno(), False)
        with suppress(BrokenPipeError):  # A long list of files would not fit in an argument.
            self.orders.write(f"{json.dumps(job)}\n".encode())

    def write(self, step: int, row: Row) -> None:
        """The row is already in the file."""
        for notice in (self.notices.read() or b"").decode(errors="replace").splitlines():
            logger.warning(f"{self.label} {notice}")

    def close(self, step: int) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            self.orders.write(b"finished\n")
            self.process.wait(self.patience)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        failed = self.process.wait()
        self.write(step, {})
        if unsent := unsent_rows(self.job.name, Path(self.job.run), self.job.team):
            logger.warning(f"{self.label} lacks {unsent} row(s); the same command sends them")
        elif failed:
            logger.warning(f"{self.label} was cut off, and may not have delivered its last rows")


def unsent_rows(name: str, run: Path, team: int) -> int:
    return max(0, _count_rows(run, team) - upload.Job(name, str(run), team).progress().rows)


def _count_rows(run: Path, team: int) -> int:
    with suppress(OSError), metrics_path(run, team).open("rb") as file:
        return sum(line.endswith(b"\n") for line in file)
    return 0

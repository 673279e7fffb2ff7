"""The process that follows a team's metrics file, and passes its rows to a tracker.

It prints a line for each notice. The first line of its input is its `Job`. A second says that the
job has finished, and the end of its input says that the job has died.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from codistill.distributed.host import STOP_SIGNALS
from codistill.errors import InputError
from codistill.metrics.jsonl import metrics_path
from codistill.metrics.services import SERVICES, Service, Tracked
from codistill.storage.files import read_json
from codistill.storage.local import write_json

FORMAT_VERSION = 1
_POLL_SECONDS, _MOST_SECONDS_BETWEEN_TRIES = 1.0, 30.0
_ROWS_AT_ONCE = 40


class Progress(NamedTuple):
    id: str | None = None
    """The tracker's name for the run."""
    rows: int = 0
    """The lines of the metrics file that it has been given."""


class Job(NamedTuple):
    name: str
    run: str
    team: int
    options: dict[str, Any] | None = None
    patience: float = 0.0

    @property
    def record(self) -> Path:
        return Path(self.run, "trackers", f"{self.name}.{self.team}.json")

    def progress(self) -> Progress:
        """A record that cannot be read or written costs only a new run in the tracker."""
        with suppress(InputError, OSError, KeyError, TypeError, ValueError):
            if (saved := read_json(self.record))["format"] == FORMAT_VERSION:
                return Progress(saved["id"], int(saved["rows"]))
        return Progress()

    def save(self, progress: Progress) -> None:
        with suppress(OSError):
            self.record.parent.mkdir(exist_ok=True)
            write_json(self.record, {"format": FORMAT_VERSION, **progress._asdict()})


class Uploader:
    def __init__(self, job: Job) -> None:
        self.job, self.progress = job, job.progress()
        self.service: Service | None = None
        self.offset = 0

    def catch_up(self) -> Service:
        """Send every whole line that is new. After an error, it looks for the run afresh."""
        job, run = self.job, Path(self.job.run)
        service, self.service = self.service, None
        with metrics_path(run, job.team).open("rb") as file:
            if service is None:
                sent = list(islice(file, self.progress.rows))
                step = next((row["step"] for row in map(_numbers, reversed(sent)) if row), -1)
                tracked = Tracked(run, job.team, job.options or {}, self.progress.id, int(step))
                service, self.offset = SERVICES[job.name](tracked), sum(map(len, sent))
                if service.id != self.progress.id:
                    self.offset = 0
                    self._advance(Progress(service.id))
            while True:
                file.seek(self.offset)
                lines = [line for line in islice(file, _ROWS_AT_ONCE) if line.endswith(b"\n")]
                if not lines:
                    self.service = service
                    return service
                service.send([row for line in lines if (row := _numbers(line))])
                self.offset += sum(map(len, lines))
                self._advance(self.progress._replace(rows=self.progress.rows + len(lines)))

    def _advance(self, progress: Progress) -> None:
        self.progress = progress
        self.job.save(progress)


def _numbers(line: bytes) -> dict[str, float] | None:
    with suppress(ValueError, AttributeError):
        row = json.loads(line)
        kept = {k: v for k, v in row.items() if v is not None and k not in ("team", "format")}
        return kept if "step" in kept else None
    return None


def without_credentials(text: str) -> str:
    for name, value in os.environ.items():
        if re.search("KEY|TOKEN|PASSWORD|SECRET", name) and len(value) > 3:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)\S*@|(?<=\?)\S+", "***", text)


def main(job: Job) -> None:
    for number in STOP_SIGNALS:  # A scheduler signals every process. This one ends with its rank.
        signal.signal(number, signal.SIG_IGN)
    notices = os.dup(1)
    os.dup2(2, 1)
    ended, succeeded = threading.Event(), threading.Event()

    def tell(notice: str) -> None:
        with suppress(OSError):
            os.write(notices, f"{notice}\n".encode(errors="replace"))

    def await_end() -> None:
        if sys.stdin.readline():
            succeeded.set()
        ended.set()
        time.sleep(job.patience)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=await_end, daemon=True).start()
    uploader, pause = Uploader(job), _POLL_SECONDS
    while True:
        last = ended.is_set()
        try:
            service = uploader.catch_up()
            if last:
                return service.finish(succeeded.is_set())
            if pause > _POLL_SECONDS:
                tell("works again, and has caught up")
            pause = _POLL_SECONDS
        except Exception as error:
            if pause == _POLL_SECONDS:
                cause = without_credentials(f"{type(error).__name__}: {error}").splitlines()[0]
                tell(f"is failing, which does not affect the training: {cause[:300]}")
            if last:
                sys.exit(1)
            pause = min(2 * pause, _MOST_SECONDS_BETWEEN_TRIES)
        ended.wait(pause)


if __name__ == "__main__":
    main(Job(*json.loads(sys.stdin.readline())))

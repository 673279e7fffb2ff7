"""What each of several separate jobs tells the others, and the user, about itself."""

import json
import re
import time
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

from codistill.metrics.sinks import MetricsSink, Row
from codistill.storage.background import BackgroundWorker, Notices
from codistill.storage.store import Store

FORMAT_VERSION = 1
FIGURES = "step", "last_step", "mlm_loss", "eval_mlm_loss", "tokens_per_second", "round", "time"
_SECONDS_APART = 10.0


class StatusSink(MetricsSink):
    """It writes in the background, and says nothing of an outage, which the exchange reports."""

    def __init__(self, bucket: Store, team: int, steps: range) -> None:
        self._bucket, self._team, self._job = bucket, team, uuid.uuid4().hex
        self._figures: dict[str, float] = {"step": steps.start, "last_step": steps.stop}
        self._worker, self._notices = BackgroundWorker("status"), Notices()
        self._due, self._written = 0.0, False

    def write(self, step: int, row: Row) -> None:
        self._figures |= {name: row[name] for name in FIGURES if name in row} | {"step": step}

    def tick(self) -> None:
        self._figures["step"] += 1
        if time.monotonic() > self._due:
            self._publish(stopped=False)

    def close(self, step: int) -> None:
        self._figures["step"] = step
        self._publish(stopped=True)
        self._worker.finish()

    def _publish(self, stopped: bool) -> None:
        self._due = time.monotonic() + _SECONDS_APART
        about = {"format": FORMAT_VERSION, "job": self._job, "stopped": stopped}
        self._worker.submit(partial(self._write, about | self._figures | {"time": time.time()}))

    def _write(self, status: dict[str, Any]) -> None:
        name = status_name(self._team)
        with suppress(OSError):
            before = self._bucket.read_json(name)
            if before is not None and not {"format", "job"} <= before.keys():
                foreign = f"{self._bucket.place(name)} is not a team's file, so it is left as it is"
                return self._notices.update("foreign", foreign)
            # A bucket has no locks, so this is how a twin is found.
            if self._written and before and before["job"] != self._job:
                twin = f"another job is team {self._team} in {self._bucket.root}"
                self._notices.update("twin", f"{twin}; give each its own --team_index")
            self._bucket.write(name, json.dumps(status).encode())
            self._written = True


def status_name(team: int) -> str:
    return f"teams/{team}.json"


def read_statuses(bucket: Store) -> dict[int, dict[str, float]]:
    """Each team's `FIGURES`, and 1 as `stopped` if it has. What is not a number is left out."""
    statuses = {}
    for name in bucket.list("teams"):
        if found := re.fullmatch(r"(\d{1,4})\.json", name):
            status = bucket.read_json(f"teams/{name}") or {}
            status = status if status.get("format") == FORMAT_VERSION else {}
            numbers = ((key, status.get(key)) for key in (*FIGURES, "stopped"))
            statuses[int(found[1])] = {
                key: value
                for key, value in numbers
                if isinstance(value, int | float) and abs(value) < 1e13
            }
    return dict(sorted(statuses.items()))

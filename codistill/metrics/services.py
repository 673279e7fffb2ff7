"""A team's run in W&B, MLflow or TensorBoard. Any of these calls may fail, or never return."""

import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from codistill.metrics.sinks import Row

_PROJECT = "codistill"
_MOST_CHARACTERS = 6000
_NOT_IN_NAMES = re.compile(r"[^\w./ -]|(?<=/)(/|\.+(?=/|$))|/$")
"""MLflow refuses a whole batch unless each name would do as a path."""
_INIT_SECONDS = count(10, 20)
"""W&B's client may report a deleted run only as it times out, so its first wait is short."""


class Tracked(NamedTuple):
    run: Path
    team: int
    options: dict[str, Any]
    id: str | None
    """The tracker's name for the run, if it has one yet."""
    step: int
    """That of the last row that it has been given, or -1."""


class Service(Protocol):
    id: str
    """The one that it was given if that run continues, and otherwise a new one."""

    def send(self, rows: Sequence[Row]) -> None: ...

    def finish(self, succeeded: bool) -> None: ...


class Wandb:
    def __init__(self, tracked: Tracked) -> None:
        import wandb

        wandb.teardown()  # After a failure, its helper process may be dead.
        try:
            self._open(wandb, tracked)
        except wandb.Error as error:
            if "previously created and deleted" not in str(error):
                raise
            self._open(wandb, tracked._replace(id=None))

    def _open(self, wandb: Any, tracked: Tracked) -> None:
        self.id, run = tracked.id or secrets.token_hex(8), tracked.run
        self.run = wandb.init(
            id=self.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            group=os.environ.get("WANDB_RUN_GROUP", run.name),
            name=f"{run.name}/team.{tracked.team}",
            dir=os.environ.get("WANDB_DIR", run),
            config=tracked.options | {"team": tracked.team},
            allow_val_change=True,
            settings=wandb.Settings(console="off", init_timeout=next(_INIT_SECONDS)),
        )
        # W&B's own step may never repeat or fall, and ours does both.
        self.run.define_metric("*", step_metric="step")

    def send(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.run.log(dict(row))

    def finish(self, succeeded: bool) -> None:
        self.run.finish(exit_code=int(not succeeded))


class MLflow:
    def __init__(self, tracked: Tracked) -> None:
        run, team, options, id, _ = tracked
        # The uploader does the retrying, and tells the user of the first failure.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        import mlflow

        self.entities, self.client = mlflow.entities, mlflow.MlflowClient()
        found = self._find(id) or self.client.create_run(
            self._experiment(),
            run_name=f"{run.name}/team.{team}",
            tags={"run": run.name, "team": str(team)},
        )
        self.id = found.info.run_id
        self.client.update_run(self.id, status="RUNNING")
        # MLflow never lets a parameter change. Each phase has its own, and a change is a tag.
        prefix, known = "phase2." * bool(options.get("phase2")), found.data.params
        now = {prefix + name: str(value)[:_MOST_CHARACTERS] for name, value in options.items()}
        new = [mlflow.entities.Param(k, v) for k, v in now.items() if k not in known]
        tags = [
            mlflow.entities.RunTag(k, v)
            for k, v in now.items()
            if found.data.tags.get(k, known.get(k, v)) != v
        ]
        with suppress(mlflow.MlflowException):  # Some servers limit them. The metrics matter more.
            self.client.log_batch(self.id, params=new, tags=tags)

    def _find(self, id: str | None) -> Any:
        try:
            found = self.client.get_run(id) if id else None
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found and found.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        try:
            return self.client.create_experiment(name)
        except Exception:  # It exists, or another team has just made it.
            if found := self.client.get_experiment_by_name(name):
                return found.experiment_id
            raise

    def send(self, rows: Sequence[Row]) -> None:
        now = round(1000 * time.time())
        metrics = [
            self.entities.Metric(_NOT_IN_NAMES.sub("_", name)[:250], value, now, int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step"
        ]
        self.client.log_batch(self.id, metrics)

    def finish(self, succeeded: bool) -> None:
        self.client.set_terminated(self.id, "FINISHED" if succeeded else "FAILED")


class TensorBoard:
    id = "events"

    def __init__(self, tracked: Tracked) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.event = Event
        self.writer = EventFileWriter(str(tracked.run / "tensorboard" / f"team.{tracked.team}"))
        # This hides the later steps that earlier files have.
        self.writer.add_event(
            Event(step=tracked.step + 1, session_log={"status": SessionLog.START})
        )

    def send(self, rows: Sequence[Row]) -> None:
        for row in rows:
            values = [{"tag": name, "simple_value": row[name]} for name in row if name != "step"]
            summary = {"value": values}
            self.writer.add_event(
                self.event(wall_time=time.time(), step=row["step"], summary=summary)
            )
        self.writer.flush()

    def finish(self, succeeded: bool) -> None:
        self.writer.close()


SERVICES: dict[str, Callable[[Tracked], Service]] = {
    "wandb": Wandb,
    "mlflow": MLflow,
    "tensorboard": TensorBoard,
}

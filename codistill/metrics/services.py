"""A team's run in W&B or in MLflow. Any of these calls may fail, or never return."""

import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from codistill.metrics.sinks import Row

_PROJECT = "codistill"


class Service(Protocol):
    id: str
    """The one that it was given if that run continues, and otherwise a new one."""

    def send(self, rows: Sequence[Row]) -> None: ...

    def finish(self, succeeded: bool) -> None: ...


class Wandb:
    def __init__(self, run: Path, team: int, options: dict[str, Any], id: str | None) -> None:
        import wandb

        self.id = id or secrets.token_hex(8)
        self.run = wandb.init(
            id=self.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            group=os.environ.get("WANDB_RUN_GROUP", run.name),
            name=f"{run.name}/team.{team}",
            dir=os.environ.get("WANDB_DIR", run),
            config=options | {"team": team},
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
        # W&B's own step may never repeat or fall, and ours does both.
        self.run.define_metric("*", step_metric="step")

    def send(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.run.log(dict(row))

    def finish(self, succeeded: bool) -> None:
        self.run.finish(exit_code=int(not succeeded))


class MLflow:
    def __init__(self, run: Path, team: int, options: dict[str, Any], id: str | None) -> None:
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
        # MLflow never lets a parameter change, so each phase has its own.
        prefix = "phase2." * bool(options.get("phase2"))
        new = {
            prefix + k: str(v) for k, v in options.items() if prefix + k not in found.data.params
        }
        self.params = [self.entities.Param(*item) for item in new.items()]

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
            self.entities.Metric(re.sub(r"[^\w./ -]", "_", name), value, now, int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step"
        ]
        self.client.log_batch(self.id, metrics, self.params)
        self.params = []

    def finish(self, succeeded: bool) -> None:
        self.client.set_terminated(self.id, "FINISHED" if succeeded else "FAILED")


SERVICES: dict[str, Callable[[Path, int, dict[str, Any], str | None], Service]] = {
    "wandb": Wandb,
    "mlflow": MLflow,
}

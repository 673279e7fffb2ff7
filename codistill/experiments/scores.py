"""Models' scores on tasks, as stored and as a table."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Self

from codistill.experiments.results import reading
from codistill.storage.local import write_json

FORMAT_VERSION = 1
SCORES = "scores.json"
SUBFOLDER = "scores"
"""Where a comparison keeps its scores."""
BASELINE = "Commonest label"


@dataclass(frozen=True)
class TaskSummary:
    metric: str
    baseline: float
    """The metric for always giving the commonest label, or for tossing a coin."""
    about: str


@dataclass(frozen=True)
class Trial:
    seed: int | None
    """None where the result does not depend on a seed."""
    metrics: dict[str, float]
    cpu_seconds: float
    failure: str | None = None
    """Why it has no metrics."""


@dataclass
class Scores:
    settings: dict[str, Any]
    tasks: dict[str, TaskSummary]
    models: dict[str, dict[str, list[Trial]]] = field(default_factory=dict)
    """The trials of each model on each task."""

    @classmethod
    def open(cls, path: Path) -> Self:
        with reading(path, "score", FORMAT_VERSION) as values:
            tasks = {name: TaskSummary(**task) for name, task in values["tasks"].items()}
            models = {
                name: {task: [Trial(**t) for t in each["trials"]] for task, each in own.items()}
                for name, own in values["models"].items()
            }
            (scores := cls(values["settings"], tasks, models)).table()  # This reads every metric.
        return scores

    def save(self, path: Path) -> None:
        def entry(model: str, task: str) -> dict[str, Any]:
            found, trials = self.values(model, task), self.models[model][task]
            return {
                "mean": fmean(found) if found else None,
                "std": stdev(found) if len(found) > 1 else None,
                "trials": list(map(dataclasses.asdict, trials)),
            }

        tasks = {name: dataclasses.asdict(task) for name, task in self.tasks.items()}
        models = {m: {task: entry(m, task) for task in own} for m, own in self.models.items()}
        about = {"format": FORMAT_VERSION, "settings": self.settings}
        write_json(path, about | {"tasks": tasks, "models": models})

    def values(self, model: str, task: str) -> list[float]:
        """The task's usual metric for each seed. A mean of the seeds that worked would flatter."""
        trials = self.models[model].get(task, [])
        if any(trial.failure for trial in trials):
            return []
        return [trial.metrics[self.tasks[task].metric] for trial in trials]

    def table(self) -> list[list[str]]:
        """The headings, a row for each model, and the baseline. Figures are percentages."""
        table = [["Model", *(f"{name} ({t.metric})" for name, t in self.tasks.items()), "Mean"]]
        for model, own in self.models.items():
            found = [self.values(model, task) for task in self.tasks]
            failures = ([t.failure for t in own.get(task, []) if t.failure] for task in self.tasks)
            cells = [why[0] if why else _cell(v) for v, why in zip(found, failures, strict=True)]
            table.append([model, *cells, _cell([fmean(map(fmean, found))] if all(found) else [])])
        floors = [task.baseline for task in self.tasks.values()]
        table.append([BASELINE, *(_cell([value]) for value in (*floors, fmean(floors or [0])))])
        return table if len(self.tasks) > 1 else [row[:-1] for row in table]


def _cell(values: list[float]) -> str:
    spread = f" ± {100 * stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * fmean(values):.1f}{spread}" if values else ""

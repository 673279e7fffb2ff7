"""A comparison's figures, as stored and as a table."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from codistill.errors import InputError
from codistill.storage.files import read_json
from codistill.storage.local import write_json

FORMAT_VERSION = 1
RECORD = "comparison.json"


@dataclass(frozen=True)
class Run:
    """Each list has an entry for every evaluation. All but `loss` are totals so far."""

    seed: int
    steps: list[int]
    loss: list[float | None]
    """The mean of the teams' own, or None if that is not finite."""
    sequences: list[float]
    """Trained on by all the teams, with a peer's forward pass counted as a third."""
    seconds: list[float]
    """Without evaluations and snapshots."""
    bytes: list[float]
    """Sent from one side of the link."""
    test_loss: float | None


@dataclass
class Outcome:
    flags: list[str]
    hidden: float
    """The share of its computing time behind which this method's traffic can hide."""
    runs: list[Run]
    disagreement: float | None = None
    """The share of masked tokens on which two seeds' models guess differently."""

    def series(self, name: str) -> np.ndarray:
        """`[seeds, evaluations]`, at the first seed's steps."""
        each = ((run.steps, np.array(getattr(run, name), float)) for run in self.runs)
        return np.array([np.interp(self.runs[0].steps, *points) for points in each])

    def seconds_on(self, megabits: float) -> np.ndarray:
        """Calculated: the measured time, and whatever of the traffic does not hide behind it."""
        busy, sent = (np.diff(self.series(name), prepend=0) for name in ("seconds", "bytes"))
        return (busy + np.maximum(0, sent * 8e-6 / megabits - self.hidden * busy)).cumsum(1)

    def cost_of(self, target: float, costs: np.ndarray) -> float | None:
        """Where the seeds' mean loss first reaches `target`."""
        loss, cost = self.series("loss").mean(0), costs.mean(0)
        for n in np.flatnonzero(loss <= target):
            return float(np.interp(target, loss[[n, n - 1]], cost[[n, n - 1]]) if n else cost[0])
        return None


@dataclass
class Comparison:
    folder: Path
    link_mbps: float
    target_loss: float | None
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> Self:
        with reading(path, "compare", FORMAT_VERSION) as values:
            outcomes = {
                name: Outcome(**each | {"runs": [Run(**run) for run in each["runs"]]})
                for name, each in values["methods"].items()
            }
            return cls(path.parent, values["link_mbps"], values["target_loss"], outcomes)

    def save(self) -> None:
        methods = {name: dataclasses.asdict(each) for name, each in self.outcomes.items()}
        asked = {"link_mbps": self.link_mbps, "target_loss": self.target_loss}
        write_json(self.folder / RECORD, {"format": FORMAT_VERSION, **asked, "methods": methods})

    @property
    def target(self) -> float:
        """By default all-reduce's final loss, or else one that every method reaches."""
        finals = {name: each.series("loss").mean(0)[-1] for name, each in self.outcomes.items()}
        finals.setdefault("all-reduce", np.fmax.reduce(list(finals.values())))
        return self.target_loss or finals["all-reduce"]

    def table(self) -> list[list[str]]:
        """The headings, then a row for each method. Columns with nothing in them are left out."""
        goal, link = f"to {self.target:.3f}", f"{self.link_mbps:,g} Mbit/s"
        tested = any(run.test_loss for each in self.outcomes.values() for run in each.runs)
        rows = [
            {
                "Method": name,
                "Seeds": str(len(each.runs)),
                "Held-out loss": _spread(each.series("loss")[:, -1]),
                "Test loss": _spread([run.test_loss for run in each.runs]) if tested else "",
                "Seeds disagree": "" if each.disagreement is None else f"{each.disagreement:.1%}",
                "Compute, sequences": f"{each.series('sequences')[:, -1].mean():,.0f}",
                "Seconds": f"{each.series('seconds')[:, -1].mean():,.1f}",
                "MB sent": f"{each.series('bytes')[:, -1].mean() / 1e6:,.1f}",
                f"Steps {goal}": _reached(each.cost_of(self.target, each.series("steps"))),
                f"Seconds {goal} at {link} (calculated)": _reached(
                    each.cost_of(self.target, each.seconds_on(self.link_mbps))
                ),
            }
            for name, each in self.outcomes.items()
        ]
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        return [headings, *([row[heading] for heading in headings] for row in rows)]


@contextmanager
def reading(path: Path, command: str, version: int) -> Iterator[dict[str, Any]]:
    """Yield what a command stored. A key or a type that then proves wrong is the file's fault."""
    values = read_json(path)
    try:
        if values["format"] > version:
            raise InputError(f"a newer codistill wrote {path}; upgrade to read it")
        yield values
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not what `codistill {command}` writes") from error


def markdown(table: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in table]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])


def _spread(losses: np.ndarray | list[float | None]) -> str:
    """The mean, and the standard deviation over seeds."""
    if not np.isfinite(values := np.array(losses, float)).all():
        return "diverged"
    return f"{values.mean():.3f}" + (f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else "")


def _reached(cost: float | None) -> str:
    return "not reached" if cost is None else f"{cost:,.0f}"

"""A team's metrics file, with a JSON object on each line."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from codistill.metrics.sinks import MetricsSink, Row
from codistill.storage.local import write_text, writing

FORMAT_VERSION = 1


def metrics_path(folder: Path, team: int) -> Path:
    return folder / f"metrics.{team}.jsonl"


def metrics_files(folder: Path) -> dict[int, Path]:
    """By team. A copy such as metrics.0.old.jsonl is not one of them."""
    names = (re.fullmatch(r"metrics\.(0|[1-9][0-9]*)\.jsonl", p.name) for p in folder.glob("*"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def finite(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def rows_until(path: Path, step: int) -> Iterator[dict[str, Any]]:
    """Without any line that a crash cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                if (row := json.loads(line))["step"] <= step:
                    yield row


class JsonLinesSink(MetricsSink):
    def __init__(self, run: Path, team: int, phase: int, step: int, begins: bool) -> None:
        """The rows that will come again are dropped: those after `step`, or all of a phase that
        `begins` here."""
        self.labels, path = {"phase": phase, "team": team}, metrics_path(run, team)
        if path.exists():
            kept = (r for r in rows_until(path, step) if not (begins and r.get("phase") == phase))
            write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
        self.file = path.open("ab", buffering=0)

    def write(self, step: int, row: Row) -> None:
        line = json.dumps({"step": step, **self.labels, **finite(row), "format": FORMAT_VERSION})
        with writing(self.file.name):
            self.file.write(f"{line}\n".encode())

    def close(self, step: int) -> None:
        self.file.close()

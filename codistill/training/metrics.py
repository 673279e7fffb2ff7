"""Where a team's rows go: its metrics file, the terminal and TensorBoard."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from tqdm import tqdm

from codistill.errors import InputError
from codistill.storage import write_text, writing
from codistill.training.older_logs import listeners
from codistill.training.options import TrainOptions
from codistill.training.snapshots.format import Position

FORMAT_VERSION = 1

_SHOWN = {
    "loss": "loss {:.3f}",
    "mlm_loss": "mlm {:.3f}",
    "nsp_loss": "nsp {:.3f}",
    "distillation_loss": "distillation {:.3f}",
    "hidden_loss": "hidden {:.3f}",
    "peers_in_use": "{} peer(s)",
    "peer_age": "{} steps old",
    "learning_rate": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "eval_mlm_loss": "held-out mlm {:.3f}",
    "eval_mlm_accuracy": "accuracy {:.1%}",
    "eval_nsp_accuracy": "nsp accuracy {:.1%}",
    "eval_agreement": "agreement {:.1%}",
}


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


def rewind_metrics(path: Path, step: int) -> None:
    """Keep the rows up to `step`. Later ones come again."""
    if path.exists():
        write_text(path, "".join(json.dumps(row) + "\n" for row in rows_until(path, step)))


def reached_target(options: TrainOptions, step: int) -> bool:
    teams = options.job_teams if options.target_mlm_accuracy else ()
    rows = (r for team in teams for r in rows_until(metrics_path(options.output_dir, team), step))
    return any(row.get("phase") == options.phase and options.reaches_target(row) for row in rows)


def import_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs the tensorboard package; install it") from error
    return SummaryWriter


def _on_a_screen() -> bool:
    # mpiexec gives each rank a terminal with no size, even when its own output goes to a file.
    return sys.stdout.isatty() and os.get_terminal_size(sys.stdout.fileno()).columns > 0


class MetricsLog(ExitStack):
    """Held by the leader of each team. On a terminal, the first also draws the progress bar."""

    def __init__(self, options: TrainOptions, team: int, at: Position, last_step: int) -> None:
        super().__init__()
        self.team, self.phase = team, options.phase
        self.last_step, step = last_step, at.step
        self.listeners = listeners(options, at.phase_start) if team == options.job_teams[0] else []
        path = metrics_path(options.output_dir, team)
        rewind_metrics(path, step)
        self.file = self.enter_context(path.open("ab", buffering=0))
        self.board = None
        if options.tensorboard:
            events = options.output_dir / "tensorboard" / f"team.{team}"
            self.board = self.enter_context(import_tensorboard()(events, purge_step=step + 1))
        self.terminal = _on_a_screen() and not options.disable_progress_bar
        self.bar = self.enter_context(
            tqdm(
                desc=f"phase {self.phase}",
                initial=step,
                total=last_step,
                unit="step",
                file=sys.stdout,
                dynamic_ncols=True,
                disable=not self.terminal or team > options.job_teams[0],
            )
        )
        self.previous: tuple[int, float] | None = None

    def tick(self) -> None:
        self.bar.update()

    def write(self, step: int, values: dict[str, float]) -> None:
        row = {"step": step, "phase": self.phase, "team": self.team, **finite(values)}
        with writing(self.file.name):
            self.file.write(json.dumps(row | {"format": FORMAT_VERSION}).encode() + b"\n")
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)

        for listener in self.listeners:
            listener.write(step, finite(values))

        parts = [f"team {self.team}", f"step {step}/{self.last_step}"]
        parts += [shown.format(values[name]) for name, shown in _SHOWN.items() if name in values]
        if values.get("skipped_steps"):
            parts.append(f"{values['skipped_steps']} skipped")
        if "elapsed_seconds" in values and not self.terminal:
            parts += self._eta(step, values["elapsed_seconds"])
        # Clear the bar, which another process may have drawn. Its next tick draws it again.
        sys.stdout.write("\r\033[K" * self.terminal + "  ".join(parts) + "\n")
        sys.stdout.flush()

    def finish(self, step: int) -> None:
        for listener in self.listeners:
            listener.finish(step)

    def _eta(self, step: int, elapsed: float) -> list[str]:
        previous, self.previous = self.previous, (step, elapsed)
        if previous is None or step == self.last_step:
            return []
        pace = (elapsed - previous[1]) / (step - previous[0])
        return [f"eta {timedelta(seconds=round(pace * (self.last_step - step)))}"]

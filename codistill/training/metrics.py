"""Where a team's rows go: its metrics file, the terminal and TensorBoard."""

import json
import math
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from tqdm import tqdm

from codistill.errors import InputError
from codistill.files import atomic
from codistill.training.options import TrainOptions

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
}


def metrics_path(folder: Path, team: int) -> Path:
    return folder / f"metrics.{team}.jsonl"


def rewind_metrics(path: Path, step: int) -> None:
    """Keep the rows up to `step`. Later ones, and any line that a crash cut short, come again."""
    if not path.exists():
        return
    kept = []
    for line in path.read_bytes().splitlines():
        try:
            if json.loads(line)["step"] <= step:
                kept.append(line + b"\n")
        except (ValueError, KeyError, TypeError):
            continue
    with atomic(path) as scratch:
        scratch.write_bytes(b"".join(kept))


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

    def __init__(self, options: TrainOptions, team: int, step: int, last_step: int) -> None:
        super().__init__()
        self.team, self.phase = team, options.phase
        self.last_step = last_step
        path = metrics_path(options.output_dir, team)
        rewind_metrics(path, step)
        self.file = self.enter_context(path.open("a", encoding="utf-8", buffering=1))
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
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        row = {"step": step, "phase": self.phase, "team": self.team, **finite}
        self.file.write(json.dumps(row | {"format": FORMAT_VERSION}) + "\n")
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)

        parts = [f"team {self.team}", f"step {step}/{self.last_step}"]
        parts += [shown.format(values[name]) for name, shown in _SHOWN.items() if name in values]
        if values.get("skipped_steps"):
            parts.append(f"{values['skipped_steps']} skipped")
        if "elapsed_seconds" in values and not self.terminal:
            parts += self._eta(step, values["elapsed_seconds"])
        # Clear the bar, which another process may have drawn. Its next tick draws it again.
        sys.stdout.write("\r\033[K" * self.terminal + "  ".join(parts) + "\n")
        sys.stdout.flush()

    def _eta(self, step: int, elapsed: float) -> list[str]:
        previous, self.previous = self.previous, (step, elapsed)
        if previous is None or step == self.last_step:
            return []
        pace = (elapsed - previous[1]) / (step - previous[0])
        return [f"eta {timedelta(seconds=round(pace * (self.last_step - step)))}"]

"""Progress lines, and on a terminal a progress bar."""

import os
import resource
import sys
from datetime import timedelta

import torch
from tqdm import tqdm

from codistill.metrics.sinks import MetricsSink, Row

_SHOWN = {
    "loss": "loss {:.3f}",
    "mlm_loss": "mlm {:.3f}",
    "nsp_loss": "nsp {:.3f}",
    "task_loss": "task {:.3f}",
    "distillation_loss": "distillation {:.3f}",
    "hidden_loss": "hidden {:.3f}",
    "peers_in_use": "{} peer(s)",
    "peer_age": "{} steps old",
    "grad_norm": "grad norm {:.2f}",
    "learning_rate": "lr {:.2e}",
    "tokens_seen": "{:,} tokens",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "mfu {:.1%}",
    "skipped_steps": "{} skipped",
    "eval_mlm_loss": "held-out mlm {:.3f}",
    "eval_mlm_accuracy": "accuracy {:.1%}",
    "eval_nsp_accuracy": "nsp accuracy {:.1%}",
    "eval_agreement": "agreement {:.1%}",
}


class ConsoleSink(MetricsSink):
    """`steps` runs from where the job starts to the phase's end. A lone `team` is None."""

    def __init__(
        self, team: int | None, phase: int, steps: range, device: torch.device, bar: bool
    ) -> None:
        self.team, self.last_step, self.device = team, steps.stop, device
        # mpiexec gives each rank a terminal with no size, even when its own output goes to a file.
        self.terminal = sys.stdout.isatty() and os.get_terminal_size(sys.stdout.fileno())[0] > 0
        self.bar = tqdm(
            desc=f"phase {phase}",
            initial=steps.start,
            total=steps.stop,
            unit="step",
            file=sys.stdout,
            dynamic_ncols=True,
            disable=not (bar and self.terminal),
        )
        self.previous: tuple[int, float] | None = None

    def tick(self) -> None:
        self.bar.update()

    def write(self, step: int, row: Row) -> None:
        unused = {name for name in ("distillation_loss", "skipped_steps") if row.get(name) == 0}
        parts_of_loss = "mlm_loss", "task_loss", "distillation_loss"
        unused |= {name for name in parts_of_loss if row.get(name) == row.get("loss")}
        parts = [f"team {self.team}"] * (self.team is not None) + [f"step {step}/{self.last_step}"]
        parts += [_SHOWN[name].format(row[name]) for name in _SHOWN if name in row.keys() - unused]
        sources = (name for name in row if name.startswith("eval_mlm_loss/"))
        parts += [f"{name.partition('/')[2]} {row[name]:.3f}" for name in sources]
        if "elapsed_seconds" in row:
            parts.append(f"peak {_peak_bytes(self.device) / 2**30:.1f} GiB")
            parts += self._eta(step, row["elapsed_seconds"]) if self.bar.disable else []
        # Clear the bar, which another process may have drawn. Its next tick draws it again.
        sys.stdout.write("\r\033[K" * self.terminal + "  ".join(parts) + "\n")
        sys.stdout.flush()

    def close(self, step: int) -> None:
        self.bar.close()

    def _eta(self, step: int, elapsed: float) -> list[str]:
        previous, self.previous = self.previous, (step, elapsed)
        if previous is None or step == self.last_step:
            return []
        pace = (elapsed - previous[1]) / (step - previous[0])
        return [f"eta {timedelta(seconds=round(pace * (self.last_step - step)))}"]


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.get_device_module(device).max_memory_allocated()

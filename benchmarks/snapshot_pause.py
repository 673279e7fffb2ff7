"""The share of a real run for which training pauses to take snapshots, at the default interval.

Also compares the steps that run beside the background write with the others, since on a CPU the
writer takes its cycles from training.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import sample_shards

from codistill.cli import main as codistill
from codistill.distributed.environment import launched
from codistill.training.loop import Trainer


def timed_rank() -> None:
    """Train as usual, and print what the loop spent on saving."""
    times: dict[str, list[float]] = {"train": [], "_save": [], "_step": [], "beside": []}

    def clock(name: str) -> None:
        inner = getattr(Trainer, name)

        def method(self: Trainer, *arguments: object) -> object:
            beside = name == "_step" and self.writer is not None and self.writer.busy
            start = time.perf_counter()
            result = inner(self, *arguments)
            times["beside" if beside else name].append(time.perf_counter() - start)
            return result

        setattr(Trainer, name, method)

    for name in ("train", "_save", "_step"):
        clock(name)
    codistill(["train", *sys.argv[1:]])
    (total,), paused, usual = times["train"], sum(times["_save"]), statistics.median(times["_step"])
    result = {
        "run_seconds": round(total, 1),
        "usual_step_ms": round(1000 * usual),
        "longest_pause_ms": round(1000 * max(times["_save"])),
        "paused": f"{paused / total:.3%}",
        "lost_beside_the_writer": f"{sum(step - usual for step in times['beside']) / total:.3%}",
    }
    print(f"RESULT {json.dumps(result)}\n", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=301)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            *[sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"],
            __file__,
            f"--input_file={sample_shards(Path(scratch), length=128)}",
            f"--output_dir={scratch}/run",
            f"--config_file={options.model}",
            f"--train_batch_size={options.batch}",
            f"--max_steps={options.steps}",
            "--online_distillation=original",
        ]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for line in output.splitlines():
        if line.startswith(("RESULT", "model", "teams")):
            print(line.removeprefix("RESULT "))


if __name__ == "__main__":
    timed_rank() if launched() else main()

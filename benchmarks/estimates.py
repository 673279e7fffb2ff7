"""Compare what --dry_run estimates with what real runs then use: memory, disk and bytes sent."""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

# This process imports no torch, since a child's peak memory starts from its parent's.
COMMAND = [sys.executable, "-m", "codistill"]
COMMON = "--learning_rate=1e-4 --num_eval_examples=8 --burnin_steps=2 --distillation_steps=4"
# The model, the method, the kind of shards, the ranks, a team's batch and the steps.
JOBS = [
    ("tiny", "--online_distillation logit --logit_payload topk", "pairs", 2, 16, 60),
    ("mini", "--online_distillation overlap", "pairs", 4, 12, 48),
    ("medium", "--diloco_steps 8", "tokens", 2, 1, 24),
    ("base", "", "tokens", 1, 1, 12),
]
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def estimated(flags: list[str], ranks: int) -> dict[str, list[float]]:
    """The sizes in each line of the dry run."""
    command = [*COMMAND, "train", *flags, "--dry_run", f"--num_ranks={ranks}"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {
        line.split()[0]: [
            float(number.replace(",", "")) * UNITS[unit]
            for number, unit in re.findall(r"([\d,.]+) ([KMG]iB|B)\b", line)
        ]
        for line in text.splitlines()
    }


def peak_memories(flags: list[str], ranks: int) -> list[int]:
    """Run the job, and return each rank's largest resident set."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    env = os.environ | meeting | {"WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    command = [*COMMAND, "train", *flags]
    started = [
        subprocess.Popen(command, env=env | {"RANK": str(rank)}, stdout=subprocess.DEVNULL)
        for rank in range(ranks)
    ]
    ends = [os.wait4(process.pid, 0) for process in started]
    if any(status for _, status, _ in ends):
        sys.exit("the job failed")
    return [usage.ru_maxrss * 1024 for *_, usage in ends]


def compare(shards: Path, ranks: int, own_flags: str) -> list[str]:
    with TemporaryDirectory() as run:
        flags = f"--input_file={shards} --output_dir={run} {COMMON} {own_flags}".split()
        estimate, peaks = estimated(flags, ranks), peak_memories(flags, ranks)
        newest = max(Path(run, "snapshots").iterdir())
        disk = sum(path.stat().st_size for path in newest.iterdir())
        rows = map(json.loads, Path(run, "metrics.0.jsonl").read_text().splitlines())
        sent = max(row.get("cross_team_bytes", 0) for row in rows)

    def cell(guess: float, real: int) -> str:
        return (
            f"{guess / 2**20:,.1f} / {real / 2**20:,.1f} ({guess / real - 1:+.1%})" if real else ""
        )

    first, *others = estimate["memory"]
    return [
        cell(first, peaks[0]),
        cell(others[0], peaks[1]) if others else "",
        cell(estimate["disk"][0], disk),
        cell(estimate["link"][0], sent),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="shards of sentence pairs")
    parser.add_argument("tokens", type=Path, help="shards of tokens")
    options = parser.parse_args()
    print("Estimated / measured, in MiB\n")
    print("| Model | Job | First rank's memory | Second rank's | A snapshot | Sent by team 0 |")
    print("|---" * 6 + "|")
    for model, method, kind, ranks, batch, steps in JOBS:
        flags = f"--config_file={model} {method} --train_batch_size={batch} --max_steps={steps}"
        flags += f" --num_steps_per_checkpoint={steps // 2}"
        job = f"{ranks} rank(s), {steps} steps of {batch} on {kind}" + f", `{method}`" * bool(
            method
        )
        cells = model, job, *compare(getattr(options, kind), ranks, flags)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

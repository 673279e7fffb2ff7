"""Pretrain on the novels, give transformers' Trainer the same time, and score both models.

    python english.py NOVELS TASKS WORK --config_file modern-mini --epochs 10

Further flags go to `codistill train`. WORK gets `english.json`, which `picture.py` draws.
The same command again goes on where it stopped.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import trainer_baseline

from codistill.metrics.jsonl import metrics_path, rows_until

TASKS = "blimp", "banking77", "sst2", "ud_ewt"
PAIRS_IN_THE_CURVE = 100


def codistill(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "codistill", *map(str, arguments)], check=True)


def scores(models: list[Path], output: Path, *flags: object) -> list[dict[str, Any]]:
    codistill("score", *models, f"--output_dir={output}", *flags)
    return list(json.loads((output / "scores.json").read_text())["models"].values())


def curve(run: Path) -> dict[int, dict[str, float]]:
    """For each step that was evaluated. The time leaves out the evaluations."""
    points, last = {}, None
    for row in rows_until(metrics_path(run, 0), 1 << 62):
        if "loss" in row:
            last = row
        if "eval_mlm_loss" in row and last:
            scale = row["step"] / last["step"]  # The last line of the log may be a few steps old.
            points[row["step"]] = {
                "tokens": round(scale * last["tokens_seen"]),
                "seconds": round(scale * (last["elapsed_seconds"] - last["evaluation_seconds"]), 1),
                "loss": round(row["eval_mlm_loss"], 4),
            }
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("novels", "tasks", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--adamw_rate", type=float, default=3.5e-3, help="that of the baseline")
    args, flags = parser.parse_known_args()
    ours, theirs, tasks = args.work / "codistill", args.work / "trainer", f"--tasks={args.tasks}"
    flags = [f"--text={args.novels}", *flags]
    codistill("train", *flags, "--keep_n_most_recent_checkpoints=1000", f"--output_dir={ours}")
    points = curve(ours)
    if not (theirs / "curve.json").exists():
        trainer_baseline.train(flags, ours, theirs, args.adamw_rate, points[max(points)]["seconds"])

    snapshots = {step: ours / "snapshots" / f"step-{step:08}" for step in points}
    snapshots = {step: path for step, path in snapshots.items() if path.exists()}
    few = "--only=blimp", f"--max_pairs={PAIRS_IN_THE_CURVE}"
    found = scores(list(snapshots.values()), args.work / "curve", tasks, *few)
    for step, own in zip(snapshots, found, strict=True):
        points[step]["blimp"] = own["blimp"]["mean"]
    models = [ours / "model", theirs / "model"]
    finals = scores(models, args.work / "scores", tasks, "--max_steps=400", "--only", *TASKS)
    curves = list(points.values()), json.loads((theirs / "curve.json").read_text())
    results = {
        name: {"curve": own, "scores": {task: final[task]["mean"] for task in TASKS}}
        for name, own, final in zip(("codistill", "trainer"), curves, finals, strict=True)
    }
    (args.work / "english.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

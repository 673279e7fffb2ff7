"""Run trials one after another on one core, and add each one's result to a table.

A line of the list holds a trial's flags for `codistill train`. Lines that the table already has
are passed over, and the list is read again after every trial, so it can grow meanwhile.
With --tasks, team 0's model is also scored on the quick suite, with the trial's seed.
"""

import argparse
import csv
import json
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from codistill import cli
from codistill.cli.train import parse_train_config

COMMON = (
    "--precision=fp32 --num_workers=0 --log_freq=100 --eval_batch_size=128 --timeout=7200 "
    "--num_steps_per_checkpoint=100000"
)
HEADER = "held_out_loss,ensemble_loss,seconds,cross_team_bytes,downstream,curve,flags"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["codistill.job.launch", "torch._dynamo"])


def _rank(environment: dict[str, str], arguments: list[str], log: Path) -> None:
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    cli.main(arguments)


def launch(arguments: list[str], count: int, log: Path) -> None:
    """Run one codistill command as `count` ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    ranks = []
    for rank in range(count):
        own = meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
        ranks.append(CONTEXT.Process(target=_rank, args=(own, arguments, log)))
        ranks[-1].start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit(log.read_text())


def result(run: Path) -> dict[str, object]:
    """Losses are the mean of the teams'. The time is team 0's, without its evaluations."""
    teams = [
        list(map(json.loads, path.read_text().splitlines()))
        for path in sorted(run.glob("metrics.*.jsonl"))
    ]
    evaluations = [[row for row in rows if "eval_mlm_loss" in row] for rows in teams]
    curve = {
        rows[0]["step"]: sum(row["eval_mlm_loss"] for row in rows) / len(rows)
        for rows in zip(*evaluations, strict=True)
    }
    last = [row for row in teams[0] if "loss" in row][-1]
    ensemble = evaluations[0][-1].get("eval_ensemble_loss")
    seconds = last["elapsed_seconds"] - last["evaluation_seconds"]
    return {
        "held_out_loss": f"{curve[max(curve)]:.4f}",
        "ensemble_loss": f"{ensemble:.4f}" if ensemble else "",
        "seconds": f"{seconds:.1f}",
        "cross_team_bytes": last["cross_team_bytes"],
        "curve": " ".join(f"{step}:{loss:.3f}" for step, loss in curve.items()),
    }


def score(run: Path, tasks: Path, seed: int | None, log: Path) -> str:
    """The accuracies on Banking77, SST-2 and UD English EWT."""
    output = log.with_name("scores")
    flags = f"--tasks={tasks}", "--quick", f"--seeds={seed or 0}", f"--output_dir={output}"
    launch(["score", str(run), *flags], 1, log)
    (scores,) = json.loads((output / "scores.json").read_text())["models"].values()
    return " ".join(f"{100 * task['mean']:.1f}" for task in scores.values())


def trial(line: str, tasks: Path | None, scratch: Path) -> dict[str, object]:
    """Each team is one process."""
    flags = [*COMMON.split(), f"--output_dir={scratch / 'run'}", *line.split()]
    config, log = parse_train_config(flags, lambda note: None), scratch / "log"
    launch(["train", *flags], config.fewest_ranks, log)
    run = config.checkpoint.output_dir
    downstream = score(run, tasks, config.seed, log) if tasks else ""
    return result(run) | {"downstream": downstream, "flags": line}


def run_pending(read: Callable[[], list[str]], table: Path, tasks: Path | None = None) -> None:
    """`read` gives the trials' lines."""
    if not table.exists():
        table.write_text(HEADER + "\n")
    while True:
        with table.open(newline="") as file:
            done = {row["flags"] for row in csv.DictReader(file)}
        lines = (" ".join(line.partition("#")[0].split()) for line in read())
        if not (pending := [line for line in lines if line and line not in done]):
            return
        with tempfile.TemporaryDirectory() as scratch:
            row = trial(pending[0], tasks, Path(scratch))
        with table.open("a", newline="") as file:
            csv.DictWriter(file, HEADER.split(","), lineterminator="\n").writerow(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--tasks", type=Path)
    options = parser.parse_args()
    run_pending(lambda: options.trials.read_text().splitlines(), options.table, options.tasks)


if __name__ == "__main__":
    main()

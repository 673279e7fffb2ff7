"""Kill a job's ranks at random moments, and compare the result with a run that was left alone.

torchrun restarts the ranks. Most kills land during training, where half the steps write a
snapshot; the rest land while the ranks start up and resume. Linux only.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from jobs import sample_shards, torchrun, training_rows

from codistill.checkpoint.search import candidates
from codistill.checkpoint.snapshot import KINDS, Snapshot

STEPS_A_KILL = 8
CLOCKS = ("meter.elapsed", "meter.seconds.")


def ranks_of(agent: subprocess.Popen) -> list[int]:
    with suppress(OSError):
        listed = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text()
        return list(map(int, listed.split()))
    return []


def soak(command: list[str], run: Path, ranks: int, kills: int, seed: int) -> Counter[str]:
    rng, done = random.Random(seed), Counter[str]()
    with (run.parent / "soak.log").open("w") as log:
        agent = subprocess.Popen(command, stdout=log, stderr=log)
    old: set[int] = set()
    while done.total() < kills and agent.poll() is None:
        current = ranks_of(agent)
        if len(current) != ranks or old & set(current):
            time.sleep(0.05)
            continue
        old, moment = set(current), "start-up" if rng.random() < 0.2 else "training"
        if moment == "training":
            goal = len(training_rows(run, 0)) + rng.randint(1, STEPS_A_KILL)
            while len(training_rows(run, 0)) < goal and agent.poll() is None:
                time.sleep(0.01)
        time.sleep(rng.uniform(0, 6 if moment == "start-up" else 0.1))
        with suppress(ProcessLookupError):
            for victim in rng.sample(current, rng.randint(1, ranks)):
                os.kill(victim, signal.SIGKILL)
            done[moment] += 1
            print(f"kill {done.total()}: in {moment}, {len(training_rows(run, 0))} steps logged")
    if agent.wait():
        sys.exit(f"the job failed:\n{(run.parent / 'soak.log').read_text()[-4000:]}")
    return done


def differences(run: Path, calm: Path) -> list[str]:
    ours, theirs = (Snapshot.open(candidates(each)[0]) for each in (run, calm))
    found = []
    for team in range(theirs.num_teams):
        for kind in KINDS:
            a, b = ours.read(team, kind), theirs.read(team, kind)
            found += [n for n in b if not n.startswith(CLOCKS) and not torch.equal(a[n], b[n])]
        losses = [
            [(r["step"], r["loss"]) for r in training_rows(each, team)] for each in (run, calm)
        ]
        found += [f"team {team}'s losses"] * (losses[0] != losses[1])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mode", choices=["original", "logit"], default="original")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    steps = (STEPS_A_KILL + 2) * options.kills
    with tempfile.TemporaryDirectory() as scratch:
        calm, run = Path(scratch, "calm"), Path(scratch, "soaked")
        flags = [
            f"--input_file={sample_shards(Path(scratch), length=32)}",
            f"--online_distillation={options.mode}",
            f"--max_steps={steps}",
            f"--burnin_steps={steps // 8}",
            f"--train_batch_size={2 * options.ranks}",
            *["--config_file=tiny", "--learning_rate=3e-3", "--distillation_steps=7"],
            *["--dynamic_masking", "--num_steps_per_checkpoint=2", "--log_freq=1"],
        ]
        command = torchrun(options.ranks, [*flags, f"--output_dir={calm}"])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        command = torchrun(options.ranks, [*flags, f"--output_dir={run}"], options.kills)
        kills = soak(command, run, options.ranks, options.kills, options.seed)
        partial = (run.parent / "soak.log").read_text().count("is partial")
        differing = differences(run, calm)
    print(f"{kills.total()} kills {dict(kills)} in {steps} steps; {partial} partial snapshots met")
    print(f"DIFFERENT: {differing}" if differing else "weights, state and losses are bit-identical")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()

"""What faults cost teams that are separate jobs, and meet in a real S3 server.

Every team is held to a set pace, so that its speed does not depend on how busy the machine is.
The other flags go to every job, and must give the data, the model and --max_steps.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from codistill.cli.train import parse_train_config
from codistill.storage.store import Store
from codistill.storage.urls import location
from codistill.sync.ledger import Ledger, Record, Update, Work
from codistill.training.loop import Trainer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import harness  # type: ignore[import-not-found]
from s3 import S3Server  # type: ignore[import-not-found]

DEADLINE, KILLS, PATIENCE = 3.0, 10, 3600
AVERAGING = "--recipe=fast", "--recipe=slow-link", f"--diloco_deadline={DEADLINE}"
CODISTILLING = "--recipe=fast", "--online_distillation=overlap", "--burnin_steps=100"
DAMAGE: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "NaN": lambda change: change * torch.nan,
    "noise": lambda change: torch.randn_like(change) * change.std(),
    "100 times": lambda change: change * 100,
}


def prepare_rank(pace: float, damage: str | None, waits: Path, flags: list[str], _: int) -> Any:
    """This runs in each job before it trains."""
    step, encode = Trainer._step, Update.encode

    def paced(self: Trainer, lr: float) -> None:
        began, before = time.monotonic(), self.timers.seconds["exchange"]
        step(self, lr)
        with waits.open("a") as file:
            print(self.timers.seconds["exchange"] - before, file=file)
        time.sleep(max(0, began + pace - time.monotonic()))

    def damaged(change: torch.Tensor, after: Record, team: int, work: Work, how: Any) -> Update:
        assert damage
        # Compression would turn NaN into zero.
        return encode(DAMAGE[damage](change), after, team, work, None if damage == "NaN" else how)

    Trainer._step = paced  # type: ignore[method-assign]
    if damage:
        Update.encode = damaged  # type: ignore[method-assign,assignment]
    return flags


class Run:
    """One exchange, and the jobs that meet in it."""

    def __init__(self, server: Any, scratch: Path, pace: float, flags: list[str]) -> None:
        self.url, self.pace, self.flags = server.url(), pace, flags
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.jobs: dict[int, Any] = {}
        config = parse_train_config([*AVERAGING, *flags, "--output_dir=."], lambda note: None)
        self.steps, self.every = config.schedule.max_steps, config.diloco.every

    def start(self, team: int, *flags: str, slower: float = 1, damage: str | None = None) -> None:
        words = [*flags, *self.flags, f"--team_index={team}", f"--exchange_dir={self.url}"]
        hook = partial(prepare_rank, self.pace * slower, damage, self.folder / "waits", words)
        quiet = {"num_workers": 0, "log_freq": 10, "precision": "fp32"}
        self.jobs[team] = harness.start_training(
            1, hook, output_dir=self.folder / str(team), **quiet
        )

    def rows(self, team: int, key: str = "loss") -> list[dict[str, Any]]:
        path = self.folder / str(team) / f"metrics.{team}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [row for row in map(json.loads, lines) if key in row]

    def await_step(self, step: float) -> None:
        while not any(row["step"] >= step for team in self.jobs for row in self.rows(team)[-1:]):
            time.sleep(0.2)

    def loss(self) -> float:
        """Team 0's, once every job has ended without an error."""
        for job in self.jobs.values():
            job.succeeds(PATIENCE)
        return self.rows(0, "eval_mlm_loss")[-1]["eval_mlm_loss"]

    def records(self) -> Iterator[Record]:
        ledger = Ledger(Store(location(self.url)), 0)
        numbers = count(1)
        while record := ledger.record(next(numbers)):
            yield record

    def faults(self) -> dict[str, int]:
        faults = [m.fault for record in self.records() for m in record.members if m.fault]
        return {fault: faults.count(fault) for fault in faults}

    def agreement(self) -> str:
        ends = {
            tuple(self.rows(n)[-1][key] for key in ("round", "shared_crc32")) for n in self.jobs
        }
        return "all end with the same weights" if len(ends) == 1 else f"the ends differ: {ends}"


def undisturbed(run: Run, teams: int) -> float:
    for team in range(teams):
        run.start(team, *AVERAGING)
    return run.loss()


def churn(new_run: Callable[[], Run], server: Any) -> None:
    run, rng = new_run(), random.Random(0)

    def start(team: int) -> None:
        run.start(team, *AVERAGING, slower=2 if team == 1 else 1)

    for team in range(3):
        start(team)
    kills = [(rng.uniform(0.05, 0.9), "kill") for _ in range(KILLS)]
    for share, event in sorted([*kills, (1 / 3, "join")]):
        run.await_step(share * run.steps)
        team = 3 if event == "join" else rng.choice(sorted(run.jobs))
        if event == "kill":
            run.jobs[team].signal(0, signal.SIGKILL)
            run.jobs[team].wait()
        start(team)
    loss, waits = run.loss(), list(map(float, (run.folder / "waits").read_text().split()))
    print(f"churn: {loss:.4f}, {run.agreement()}, {run.faults()}, longest wait {max(waits):.2f} s")
    calm = new_run()
    calm.flags = [*calm.flags, f"--max_steps={len(waits) // 4}"]  # Lost steps count too.
    print(f"undisturbed, {len(waits) // 4} steps of four teams: {undisturbed(calm, 4):.4f}")


def bad_team(new_run: Callable[[], Run], server: Any) -> None:
    print(f"two teams, no bad one: {undisturbed(run := new_run(), 2):.4f}, {run.faults()}")
    for damage in DAMAGE:
        (run := new_run()).start(2, *AVERAGING, damage=damage)
        print(f"beside one that sends {damage}: {undisturbed(run, 2):.4f}, {run.faults()}")


def late_peer(new_run: Callable[[], Run], server: Any) -> None:
    for name, flags in {"alone": None, "late peer": [], "no gap": ["--max_peer_gap=99"]}.items():
        (run := new_run()).start(0, *CODISTILLING, *flags or [])
        if flags is not None:
            run.await_step(run.steps / 2)
            run.start(1, *CODISTILLING, f"--steps_this_run={run.steps // 2}")
        print(f"the leader, {name}: {run.loss():.4f}")


def outage(new_run: Callable[[], Run], server: Any) -> None:
    run = new_run()
    for team in range(2):
        run.start(team, *AVERAGING)
    run.await_step(run.steps / 3)
    server.stop()
    run.await_step(run.steps / 3 + 5 * run.every)
    server.start()
    loss, most = run.loss(), max(m.steps for record in run.records() for m in record.members)
    print(f"outage: {loss:.4f}, {run.agreement()}, {run.faults()}, a round of {most} steps")


CASES = {case.__name__: case for case in (churn, bad_team, late_peer, outage)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--pace", type=float, default=0.1, help="the seconds of a step")
    options, flags = parser.parse_known_args()
    with S3Server() as server, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(server.environment)
        for name in options.cases:
            CASES[name](partial(Run, server, Path(scratch), options.pace, flags), server)
            sys.stdout.flush()


if __name__ == "__main__":
    main()

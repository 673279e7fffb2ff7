"""Step time and bytes of every way to train on two nodes, at several link rates.

The nodes are network namespaces with one rank each, joined by a veth pair that `tc tbf` limits
in both directions. Methods and rates take turns in one pair of processes, so that all meet the
same noise. A turn covers one whole period between swaps. Needs root and iproute2.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from link import launch, limit
from work import RATE, Work, trial_of

from codistill.models.build import build_model

WORK = Work("tiny", batch_size=16, length=64, padding=0)
PERIOD = 50


class Method(NamedTuple):
    flags: dict[str, Any]
    steps: int
    """In one turn."""
    turns: int = 1
    """In one round."""


METHODS = {
    "all-reduce": Method({}, 3),
    "DiLoCo": Method({"diloco_steps": PERIOD}, PERIOD),
    "original": Method({"online_distillation": "original"}, PERIOD),
    "overlap": Method({"online_distillation": "overlap"}, PERIOD),
    "overlap, int8": Method({"online_distillation": "overlap", "swap_precision": "int8"}, PERIOD),
    "logit, dense": Method({"online_distillation": "logit"}, 3),
    "logit, topk": Method({"online_distillation": "logit", "logit_payload": "topk"}, 5, 6),
    "logit, sampled": Method({"online_distillation": "logit", "logit_payload": "sampled"}, 5, 6),
}


class Turn(NamedTuple):
    """Means for one step."""

    seconds: float
    logged: float
    counted: float


class Contestant:
    def __init__(self, method: Method) -> None:
        self.trial = trial_of(build_model(WORK.config), "fp32", torch.device("cpu"), **method.flags)
        self.batches = (self.trial.batch(WORK.rows(seed)) for seed in count())
        # Past the first swap's landing, so that every later one leaves and lands within a turn.
        self.turn(PERIOD // 2 + 1 if method.steps == PERIOD else 2)

    def turn(self, steps: int) -> Turn:
        dist.barrier()
        logged, counted, start = 0.0, transmitted(), time.perf_counter()
        for _ in range(steps):
            logged += self.trial.module.step(next(self.batches), RATE).bytes_sent.item()
        dist.barrier()
        totals = time.perf_counter() - start, logged, transmitted() - counted
        return Turn(*(total / steps for total in totals))


def transmitted() -> int:
    return int(Path("/sys/class/net/link0/statistics/tx_bytes").read_text())


def measure(rates: list[int], rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    contestants = {name: Contestant(method) for name, method in METHODS.items()}
    turns: dict[tuple[str, int], list[Turn]] = defaultdict(list)
    for _, (name, method) in product(range(rounds), METHODS.items()):
        for rate in [0, *rates] * method.turns:
            limit(rate)
            turns[name, rate].append(contestants[name].turn(method.steps))
    if dist.get_rank() == 0:
        report(turns, rates)
    dist.barrier()
    dist.destroy_process_group()


def report(turns: dict[tuple[str, int], list[Turn]], rates: list[int]) -> None:
    def median(name: str, rate: int) -> Turn:
        return Turn(*map(statistics.median, zip(*turns[name, rate], strict=True)))

    print("Milliseconds a step (share of its own unthrottled speed; speed against all-reduce)\n")
    headings = ["Method", "Unthrottled", *(f"{rate:,} Mbit/s" for rate in rates)]
    print("|", " | ".join(headings), "| Bytes a step | Logged / counted |")
    print("|---" * (len(headings) + 2) + "|")
    for name in METHODS:
        free, slowest = median(name, 0), median(name, min(rates))
        cells = [f"{1000 * free.seconds:,.0f}"]
        for rate in rates:
            ours, theirs = median(name, rate).seconds, median("all-reduce", rate).seconds
            cells.append(f"{1000 * ours:,.0f} ({free.seconds / ours:.0%}; {theirs / ours:.1f}×)")
        agreement = f"{slowest.logged / slowest.counted:.2f}" if slowest.logged else ""
        print("|", " | ".join([name, *cells, f"{slowest.counted:,.0f}", agreement]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", type=int, default=[1000, 150, 50], help="in Mbit/s")
    parser.add_argument("--rounds", type=int, default=3, help="times to measure everything")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        measure(options.rates, options.rounds)
    else:
        launch([sys.executable, *sys.argv, "--inside"])


if __name__ == "__main__":
    main()

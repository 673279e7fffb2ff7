"""This rank's micro-batches for each step."""

from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import torch

from codistill.bert.batch import Batch
from codistill.data.loader import Request, prefetch
from codistill.seeds import derive_seed
from codistill.training.plan import Plan
from codistill.training.snapshots.format import Position


class Meal(NamedTuple):
    batches: list[Batch]
    upcoming: Batch | None
    """The first of the next step's."""


def positions(plan: Plan) -> Iterator[Position]:
    """Where each of this job's steps starts."""
    at = plan.start.position
    while at.step < plan.stop_step:
        yield at
        at = at.advanced(plan.options.train_batch_size)


def request(plan: Plan, at: Position, team: int, team_rank: int) -> Request:
    """A team's batch is the next stretch of its stream, and each rank takes a slice of it."""
    size = plan.options.train_batch_size // plan.team_size
    stream = "all" if plan.options.exchange.shares_batches(at.step) else team
    seed = derive_seed(at.seed, "data", at.phase, stream)
    return Request(seed, at.samples + team_rank * size, size)


def micro_batches(
    plan: Plan, requests: Iterator[Request], device: torch.device
) -> Generator[list[Batch], None, None]:
    for rows in prefetch(plan.samples(), requests, plan.options.num_workers):
        micro = rows.size // plan.options.gradient_accumulation_steps
        pieces = (rows.take(slice(first, first + micro)) for first in range(0, rows.size, micro))
        yield [Batch.pack(*piece).to(device) for piece in pieces]


def feed(
    plan: Plan, team: int, team_rank: int, device: torch.device
) -> Generator[Meal, None, None]:
    requests = (request(plan, at, team, team_rank) for at in positions(plan))
    for batches, following in pairwise(chain(micro_batches(plan, requests, device), [[]])):
        yield Meal(batches, next(iter(following), None))

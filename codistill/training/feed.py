"""This rank's micro-batches for each step."""

from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch

from codistill.bert.batch import Batch, packing_order
from codistill.data.hdf5 import BLOCK_ROWS
from codistill.data.loader import Request, prefetch
from codistill.data.rows import Rows
from codistill.seeds import derive_seed
from codistill.training.plan import Plan
from codistill.training.snapshots.format import Position
from codistill.training.teacher.lesson import Lesson
from codistill.transfer import send

_MOST_NEIGHBOURS = 8


class Meal(NamedTuple):
    """One step's."""

    batches: list[Batch]
    lessons: list[Lesson]
    """For each batch, if the teacher is cached."""
    upcoming: Batch | None = None
    """The first of the next step's."""


def positions(plan: Plan) -> Iterator[Position]:
    """Where each of this job's steps starts."""
    at = plan.start.position
    while at.step < plan.stop_step:
        yield at
        at = at.advanced(plan.options.train_batch_size)


def request(plan: Plan, at: Position, team: int, team_rank: int) -> Request:
    """A team's batch is the next stretch of its stream, and each rank takes a slice of it.

    A step lasts as long as its slowest rank's. So neighbours read each other's slices, as far as
    that takes no more than a block, and deal the rows out again by length.
    """
    size = plan.options.train_batch_size // plan.team_size
    most = max(1, min(_MOST_NEIGHBOURS, BLOCK_ROWS // size))
    parts = max(n for n in range(1, most + 1) if plan.team_size % n == 0)
    part = team_rank % parts
    stream = "all" if plan.options.exchange.shares_batches(at.step) else team
    seed = derive_seed(at.seed, "data", at.phase, stream)
    return Request(seed, at.samples + (team_rank - part) * size, parts * size, part, parts)


def micro_batches(
    plan: Plan, requests: Iterator[Request], device: torch.device
) -> Generator[Meal, None, None]:
    for loaded in prefetch(plan.samples(), requests, plan.options.num_workers):
        rows, stored = (loaded, None) if isinstance(loaded, Rows) else loaded
        meal = Meal([], [])
        for piece in np.array_split(np.arange(rows.size), plan.options.gradient_accumulation_steps):
            meal.batches.append(Batch.pack(*rows.take(piece)).to(device))
            if stored:
                lesson = stored.take(piece[packing_order(rows.lengths[piece])]).lesson()
                meal.lessons.append({name: send(values, device) for name, values in lesson.items()})
        yield meal


def feed(
    plan: Plan, team: int, team_rank: int, device: torch.device
) -> Generator[Meal, None, None]:
    requests = (request(plan, at, team, team_rank) for at in positions(plan))
    for meal, following in pairwise(chain(micro_batches(plan, requests, device), [Meal([], [])])):
        yield meal._replace(upcoming=next(iter(following.batches), None))

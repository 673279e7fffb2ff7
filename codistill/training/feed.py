"""This rank's micro-batches for each step."""

from collections.abc import Callable, Generator, Iterator

import torch

from codistill import Teams
from codistill.bert.batch import Batch
from codistill.data.loader import Request, prefetch
from codistill.seeds import derive_seed
from codistill.training.plan import Plan


def feed(
    plan: Plan, teams: Teams, shared: Callable[[int], bool], device: torch.device
) -> Generator[list[Batch], None, None]:
    """A team's batch is the next stretch of its stream, and each rank takes a slice of it.

    `shared(step)` says when all teams read one stream in place of their own.
    """
    options = plan.options
    size = options.train_batch_size // teams.team_size
    micro = size // options.gradient_accumulation_steps

    def requests() -> Iterator[Request]:
        at = plan.start.position
        while at.step < plan.stop_step:
            stream = derive_seed(
                at.seed, "data", at.phase, "all" if shared(at.step) else teams.team
            )
            yield Request(stream, at.samples + teams.team_rank * size, size)
            at = at.advanced(options.train_batch_size)

    for rows in prefetch(plan.samples(), requests(), options.num_workers):
        pieces = (rows.take(slice(first, first + micro)) for first in range(0, size, micro))
        yield [Batch.pack(*piece).to(device) for piece in pieces]

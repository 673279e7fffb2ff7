"""Each rank's micro-batches for each step."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, pairwise

import numpy as np
import torch

from codistill.checkpoint.snapshot import TrainState
from codistill.data.loader import Request, prefetch
from codistill.data.rows import Rows
from codistill.data.seeds import derive_seed
from codistill.data.shards.hdf5 import BLOCK_ROWS
from codistill.models.batch import Batch, packing_order
from codistill.ops.transfer import send
from codistill.spec.run import RunSpec
from codistill.teacher.pipeline import TeacherStep
from codistill.training.step import StepBatch

_MOST_NEIGHBOURS = 8


def build_dataloader(
    spec: RunSpec, team: int, team_rank: int, device: torch.device
) -> Generator[StepBatch, None, None]:
    requests = (_request(spec, state, team, team_rank) for state in _states(spec))
    for batch, following in pairwise(chain(_load(spec, requests, device), [StepBatch([])])):
        ahead = following.micro_batches if spec.config.distill.overlaps else ()
        yield batch._replace(upcoming=next(iter(ahead), None))


def build_teacher_dataloader(
    spec: RunSpec, device: torch.device
) -> Generator[TeacherStep, None, None]:
    """For a teacher's rank, which reads every student's batches. Teams may share one."""

    def readers(state: TrainState) -> dict[Request, list[int]]:
        ranks: dict[Request, list[int]] = {}
        for rank in range(len(spec.config.job_teams) * spec.team_size):
            n, team_rank = divmod(rank, spec.team_size)
            request = _request(spec, state, spec.config.job_teams[n], team_rank)
            ranks.setdefault(request, []).append(rank)
        return ranks

    requests = chain.from_iterable(map(readers, _states(spec)))
    with closing(_load(spec, requests, device)) as loaded:
        for state in _states(spec):
            groups = readers(state).values()
            work = ((batch, ranks) for ranks in groups for batch in next(loaded).micro_batches)
            yield state.step + 1, work


def _states(spec: RunSpec) -> Iterator[TrainState]:
    """Where each of this job's steps starts."""
    state = spec.resume.state
    while state.step < spec.stop_step:
        yield state
        state = state.advanced(spec.config.data.train_batch_size)


def _request(spec: RunSpec, state: TrainState, team: int, team_rank: int) -> Request:
    """A team's batch is the next stretch of its stream, and each rank takes a slice of it.

    A step lasts as long as its slowest rank's. So neighbours read each other's slices, as far as
    that takes no more than a block, and deal the rows out again by length.
    """
    size = spec.config.data.train_batch_size // spec.dp_size
    most = max(1, min(_MOST_NEIGHBOURS, BLOCK_ROWS // size))
    parts = max(n for n in range(1, most + 1) if spec.dp_size % n == 0)
    dp_rank = team_rank // spec.config.parallel.layer_shards
    part = dp_rank % parts
    stream = "all" if spec.config.distill.shares_batches(state.step) else team
    seed = derive_seed(state.seed, "data", state.phase, stream)
    extra = spec.config.extra_masking_at(state.phase_step)
    return Request(seed, state.samples + (dp_rank - part) * size, parts * size, part, parts, extra)


def _load(
    spec: RunSpec, requests: Iterator[Request], device: torch.device
) -> Generator[StepBatch, None, None]:
    config = spec.config.data
    for loaded in prefetch(spec.samples(), requests, config.num_workers):
        rows, stored = (loaded, None) if isinstance(loaded, Rows) else loaded
        batches, outputs = [], []
        for index in np.array_split(np.arange(rows.size), config.gradient_accumulation_steps):
            batches.append(Batch.pack(*rows.take(index)).to(device))
            if stored:
                output = stored.take(index[packing_order(rows.lengths[index])]).tensors()
                outputs.append({name: send(values, device) for name, values in output.items()})
        yield StepBatch(batches, outputs)

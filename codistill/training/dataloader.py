"""Each rank's micro-batches for each step."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, product, starmap

import numpy as np
import torch

from codistill.checkpoint.snapshot import TrainState
from codistill.data.loader import Request, SampleSource, prefetch
from codistill.data.rows import Rows
from codistill.data.seeds import derive_seed
from codistill.data.shards.hdf5 import BLOCK_ROWS
from codistill.distributed.collectives import lengthened
from codistill.distributed.host import available_cores
from codistill.finetuning.samples import TaskSamples
from codistill.models.batch import Batch, Shape, packing_order
from codistill.models.config import BertConfig
from codistill.models.flops import training_flops
from codistill.ops.transfer import send
from codistill.spec.run import RunSpec
from codistill.teacher.output import StoredOutput
from codistill.teacher.pipeline import TeacherStep
from codistill.training.step import StepBatch

_MOST_NEIGHBOURS = 8
_MOST_WORKERS = 6  # So many keep an H100 busy with the smallest models.


@dataclass(frozen=True)
class Shapes:
    """The few shapes to which micro-batches of so many `samples` are padded."""

    samples: int
    max_length: int
    pairs: bool
    """Token shards have no use for a row for each sequence, whose number varies widely."""

    def padded(self, batch: Batch) -> Batch:
        tokens = self.samples * self.max_length
        # Masking rates of 15, 30, 45 and 60% each come just under a multiple of 5/32.
        units = Shape(math.ceil(tokens * 5 / 32), self.samples, math.ceil(tokens / 16))
        sizes = zip(batch.shape, units, strict=True)
        shape = Shape(*(unit * max(1, math.ceil(size / unit)) for size, unit in sizes))
        shape = shape._replace(sequences=shape.sequences * self.pairs)
        if batch.shape.tokens <= tokens:
            shape = shape._replace(tokens=min(shape.tokens, tokens))
        return batch.padded(shape, self.max_length)


@dataclass(frozen=True)
class Packer:
    """A worker's job: from a request to a step's micro-batches, on the host."""

    samples: SampleSource
    count: int
    shapes: Shapes | None
    models: Sequence[BertConfig]
    """Those whose products are to be counted."""

    @classmethod
    def of(cls, spec: RunSpec, models: Sequence[BertConfig] = ()) -> "Packer":
        data, shapes = spec.config.data, None
        if spec.execution.replayed:
            by_sequence = spec.data.pairs or spec.config.has_task
            shapes = Shapes(data.micro_batch_size(spec.dp_size), spec.data.max_length, by_sequence)
        return cls(spec.samples(), data.gradient_accumulation_steps, shapes, models)

    def __call__(self, request: Request) -> tuple[list[Batch], list[StoredOutput], float]:
        rows, stored = self._micro_batches(request)
        batches = [Batch.pack(*each) for each in rows]
        flops = sum(starmap(training_flops, product(self.models, batches)), 0.0)
        return [*map(self.shapes.padded, batches)] if self.shapes else batches, stored, flops

    def _micro_batches(self, request: Request) -> tuple[list[Rows], list[StoredOutput]]:
        # Whole samples fill a shape, and rows would not. A task's rows may belong together.
        if isinstance(self.samples, TaskSamples) or (self.shapes and not self.shapes.pairs):
            first, parts = request.part * self.count, request.parts * self.count
            requests = (request._replace(part=first + n, parts=parts) for n in range(self.count))
            return list(map(self.samples.read, requests)), []
        loaded = self.samples.load(request)
        rows, stored = (loaded, None) if isinstance(loaded, Rows) else loaded
        indices = np.array_split(np.arange(rows.size), self.count)
        orders = (index[packing_order(rows.lengths[index])] for index in indices)
        return list(map(rows.take, indices)), list(map(stored.take, orders)) if stored else []


def build_dataloader(
    spec: RunSpec, team: int, team_rank: int, device: torch.device
) -> Generator[StepBatch, None, None]:
    requests = (_request(spec, state, team, team_rank) for state in _states(spec))
    models = spec.models.configs if spec.config.distill.family else [spec.models.configs[team]]
    counted = device.type != "cpu" and all(model.unpadded for model in models)
    packer = Packer.of(spec, models if counted else ())
    return _load(spec, packer, requests, device)


def build_teacher_dataloader(
    spec: RunSpec, device: torch.device
) -> Generator[TeacherStep, None, None]:
    """For a teacher's rank, which reads every student's batches. Teams may share one."""

    def readers(state: TrainState) -> dict[Request, list[int]]:
        ranks: dict[Request, list[int]] = {}
        for rank in range(spec.config.groups * spec.team_size):
            n, team_rank = divmod(rank, spec.team_size)
            request = _request(spec, state, spec.config.job_teams[n], team_rank)
            ranks.setdefault(request, []).append(rank)
        return ranks

    requests = chain.from_iterable(map(readers, _states(spec)))
    with closing(_load(spec, Packer.of(spec), requests, device)) as loaded:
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
    spec: RunSpec, packer: Packer, requests: Iterator[Request], device: torch.device
) -> Generator[StepBatch, None, None]:
    workers = spec.config.data.num_workers
    if workers is None:
        spare = available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
        workers = max(1, min(_MOST_WORKERS, spare)) if spec.execution.compiled else 1
    for batches, stored, flops in prefetch(packer.samples, requests, workers, packer):
        outputs = []
        for batch, output in zip(batches, stored, strict=False):
            rows = {"nsp": batch.shape.sequences}
            outputs.append(
                {
                    name: send(lengthened(values, rows.get(name, batch.shape.predictions)), device)
                    for name, values in output.tensors().items()
                }
            )
        yield StepBatch([batch.to(device) for batch in batches], outputs, flops)

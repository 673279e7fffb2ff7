"""The largest micro-batch that fits, going by shapes and by a device's whole memory.

Neither a clock nor the memory that is free has a say, so one command always makes one choice.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from codistill.config import STORED
from codistill.data.rows import Rows
from codistill.plan.footprint import Machine, peak_bytes
from codistill.spec.run import RunSpec

# What a larger micro-batch may take of the memory that the smallest one leaves. A CPU gains little
# from it, and has other programs to serve.
_GPU_SHARE, _CPU_SHARE = 0.85, 0.5
_NOT_WORTH_SAVING = 256 << 20
_WORST_OVERESTIMATE = 1.25


def with_micro_batch(
    spec: RunSpec, machine: Machine, agree: Callable[[int], int] = lambda own: own
) -> RunSpec:
    """With `--gradient_accumulation_steps`, unless someone has chosen it. The batch stays."""
    if "gradient_accumulation_steps" in spec.config.origins:
        return spec
    stored = _stored_accumulation(spec, machine)
    steps = agree(stored or least_accumulation(spec, machine))
    origin = STORED.name if steps == stored else "the memory"
    config, data = spec.config.choosing(origin, gradient_accumulation_steps=steps), spec.data
    if not config.eval.eval_batch_size:
        held_out = [each._replace(batches=_split(each.batches, steps)) for each in data.held_out]
        data = dataclasses.replace(data, held_out=held_out)
    return dataclasses.replace(spec, config=config, data=data)


def least_accumulation(spec: RunSpec, machine: Machine) -> int:
    rows, peak = spec.config.data.train_batch_size // spec.dp_size, peak_bytes(spec, machine)
    spare = (machine.capacity - peak(rows)) * (_CPU_SHARE if machine.is_cpu else _GPU_SHARE)
    most = peak(rows) + max(spare, _NOT_WORTH_SAVING)
    return next(n for n in range(1, rows + 1) if rows % n == 0 and peak(n) <= most)


def _stored_accumulation(spec: RunSpec, machine: Machine) -> int | None:
    """Dropout masks depend on it, so a phase keeps it unless it has moved to other hardware."""
    config, snapshot = spec.config, spec.resume.snapshot
    if snapshot is None or spec.resume.begins_phase:
        return None
    steps = snapshot.options.get("gradient_accumulation_steps")
    same_ranks = snapshot.options.get("num_ranks") in (None, config.parallel.num_ranks)
    if not (steps and same_ranks) or config.data.train_batch_size % (spec.dp_size * steps):
        return None
    fits = peak_bytes(spec, machine)(steps) < _WORST_OVERESTIMATE * machine.capacity
    return steps if fits else None


def _split(batches: list[Rows], parts: int) -> list[Rows]:
    return [
        rows.take(index)
        for rows in batches
        for index in np.array_split(np.arange(rows.size), min(parts, rows.size))
    ]

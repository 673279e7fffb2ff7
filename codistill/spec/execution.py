"""Whether a job's kernels are compiled and its steps replayed, and if not, why not."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NamedTuple

import torch

from codistill.config import TrainConfig
from codistill.errors import InputError
from codistill.models.config import BertConfig
from codistill.ops import Ops, best_ops
from codistill.ops.cuda.ops import why_not_triton

_FEWEST_STEPS = 50
"""A shorter phase would not repay the compiling."""


class Execution(NamedTuple):
    compiled: bool = False
    fused: bool = False
    """Whether by our own Triton kernels, and not by `torch.compile`."""
    replayed: bool = False
    """Whether batches are padded to a few shapes, and steps are replayed as CUDA graphs."""

    def ops(self, device: torch.device) -> Ops:
        if not self.compiled:
            return best_ops(device)
        # Only torch's builds for GPUs have Triton, and the compiler takes seconds to import.
        name = "triton_ops:TritonOps" if self.fused else "inductor_ops:InductorOps"
        return resolve_name(f"codistill.ops.cuda.{name}")()


def choose_execution(
    config: TrainConfig, models: Sequence[BertConfig], device: torch.device, notes: list[str]
) -> Execution:
    """`models` are all that run in the job. On a CPU there are no launches to save."""
    if device.type == "cpu" or config.runtime.compile is False:
        return Execution()
    asked, parallel = config.runtime.compile, config.parallel
    reason = None if config.card and config.card.nvidia else why_not_triton(device)
    if reason:
        if asked:
            raise InputError(f"--compile cannot work here, since {reason}")
        notes.append(f"the step runs eagerly, which is slower, since {reason}")
        return Execution()
    if config.schedule.max_steps < _FEWEST_STEPS and not asked:
        notes.append("the step runs eagerly, since so few would not repay compiling")
        return Execution()
    if not asked:  # The compiler picks kernels by timing them, so it cannot be deterministic.
        return Execution(compiled=not config.runtime.deterministic)
    if not all(model.unpadded for model in models):
        reason = "transformers runs one of the models"
    elif parallel.fsdp or parallel.tensor_parallel_size > 1:
        reason = "a sharded model communicates in every layer"
    if reason:
        notes.append(f"the step is not replayed as a CUDA graph, since {reason}")
    return Execution(compiled=True, fused=True, replayed=not reason)

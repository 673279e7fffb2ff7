"""A task's teacher runs once on each row, however many epochs its students train for."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from codistill.data.prepare.workers import Progress
from codistill.distributed.watchdog import Unwatched, Watchdog
from codistill.finetuning.samples import TaskSamples
from codistill.models.batch import Batch
from codistill.models.families import TaskShape
from codistill.parallel.replica import ParallelDims
from codistill.spec.run import RunSpec
from codistill.teacher.output import TeacherOutput
from codistill.teacher.source import Outputs
from codistill.training.dataloader import build_epoch_dataloader


class TeacherTable:
    """An output for each row, or a tagger's for each token. Spare rows share the last entry."""

    def __init__(self, task: TaskShape, samples: TaskSamples, device: torch.device) -> None:
        self.values = torch.zeros(samples.count_outputs(task) + 1, task.outputs, device=device)
        self._starts = None
        if task.kind == "tags":
            self._starts = torch.from_numpy(np.append(0, samples.lengths.cumsum())).to(device)

    def places(self, batch: Batch) -> Tensor:
        numbers = batch.next_sentence_labels
        if self._starts is None:
            return numbers
        owners = ((batch.positions == 0).cumsum(0) - 1).clamp(max=batch.sequences)
        return self._starts[F.pad(numbers, (0, 1), value=-1)[owners]] + batch.positions

    def outputs(self, batches: Sequence[Batch], _: object) -> Iterator[TeacherOutput]:
        return ({"task": self.values[self.places(batch)]} for batch in batches)


def tabulate(
    teacher: Outputs, spec: RunSpec, dims: ParallelDims, watchdog: Watchdog | Unwatched
) -> TeacherTable:
    """Each rank runs a share. The batches never change, so a resumed run gets the same values."""
    samples, task = spec.samples(), spec.teacher and spec.teacher.config.task
    assert isinstance(samples, TaskSamples) and task
    table = TeacherTable(task, samples, dims.device)
    shown = len(samples.ids) // dims.dp_size if dims.dp_rank == 0 else 0
    with (
        closing(build_epoch_dataloader(spec, dims.dp_rank, dims.device)) as steps,
        Progress("running the teacher", shown, "token", least=1 << 14) as progress,
    ):
        for step in steps:
            watchdog.waiting_for("the teacher's pass over the text")
            (batch,), (output,) = step.micro_batches, teacher(step.micro_batches, ())
            table.values[table.places(batch)] = output["task"]
            progress.advance(batch.shape.tokens)
    if dims.dp_size > 1:
        dist.all_reduce(table.values, group=dims.teams.team_group)
    return table

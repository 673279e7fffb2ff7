"""The teacher on the job's last ranks: a pipeline of stages that works ahead of the students.

Every stage reads the students' batches for itself, so only activations travel. They go from host
to host, where sending needs nothing of either device.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.distributed.watchdog import Watchdog
from codistill.models.batch import Batch
from codistill.ops.replay import Replayed
from codistill.ops.transfer import send
from codistill.optim.precision import DTYPES
from codistill.teacher.output import TeacherOutput
from codistill.teacher.spec import TeacherSpec
from codistill.teacher.stage import Stage

_STEPS_AHEAD = 2
_BATCHES_BETWEEN_STAGES = 2

TeacherStep = tuple[int, Iterable[tuple[Batch, Sequence[int]]]]
"""A step's number, and its micro-batches, each with the ranks that wait for its output."""


class TeacherRank:
    """A stage may be split over `shards` consecutive ranks, which all have its whole output.

    Each of them passes that to the rank at its own position in the next stage, or in each
    tensor-parallel group of students.
    """

    def __init__(
        self, stage: Stage, shards: int, device: torch.device, watchdog: Watchdog, replays: bool
    ) -> None:
        self.stage, self.shards, self.device, self.watchdog = stage, shards, device, watchdog
        run = stage.predict if stage.last else stage.encode
        self._run: Callable[..., Any] = Replayed(run) if replays else run
        self.rank = dist.get_rank()
        self._unreceived: deque[list[dist.Work]] = deque()

    def serve(self, steps: Iterable[TeacherStep]) -> None:
        for step, batches in steps:
            if not self.watchdog.may_begin(step):
                break
            if self.stage.last:
                self._make_room(_STEPS_AHEAD)
            self.watchdog.waiting_for("its batch from the shards")
            for batch, students in batches:
                self._pass_on(batch, students)
        self._make_room(1)

    def _pass_on(self, batch: Batch, students: Sequence[int]) -> None:
        self.watchdog.waiting_for("the teacher's layers")
        stage, x = self.stage, None
        if not stage.first:
            x = torch.empty(len(batch.input_ids), stage.model.config.hidden_size)
            dist.recv(x, self.rank - self.shards, dist.group.WORLD)
            x = send(x, self.device)
        if stage.last:
            messages = list(self._run(batch, x).values())
            ranks = [rank for rank in students if rank % self.shards == self.rank % self.shards]
        else:
            messages, ranks = [self._run(batch, x).float()], [self.rank + self.shards]
            self._make_room(_BATCHES_BETWEEN_STAGES)
        for message in (each.cpu() for each in messages if each.numel()):
            works = (dist.isend(message, rank, dist.group.WORLD) for rank in ranks)
            self._unreceived[-1] += filter(None, works)

    def _make_room(self, most: int) -> None:
        """Start a new group of messages, once at most `most` will be on their way."""
        self.watchdog.waiting_for("the teacher's output to be taken")
        while len(self._unreceived) >= most:
            for work in self._unreceived.popleft():
                work.wait()
        self._unreceived.append([])


def receive(
    teacher: TeacherSpec, batches: Sequence[Batch], shards: int, device: torch.device
) -> Iterator[TeacherOutput]:
    """A student's side. It asks for the whole step at once, and waits for each as it is needed."""
    source = dist.get_world_size() - shards + dist.get_rank() % shards
    dtype, task = DTYPES[teacher.precision], teacher.config.task

    def ask(batch: Batch) -> tuple[dict[str, Tensor], list[dist.Work | None]]:
        shapes = {
            "mlm": (len(batch.masked_lm_ids), teacher.config.hidden_size),
            "nsp": (batch.sequences, 2),
            "states": (len(batch.input_ids), teacher.config.hidden_size),
        }
        names = ["states"] * teacher.gives_states + [
            name for name in teacher.heads if name in shapes
        ]
        output = {name: torch.empty(shapes[name], dtype=dtype) for name in names}
        if task:
            rows = len(batch.input_ids) if task.kind == "tags" else batch.sequences
            output["task"] = torch.empty(rows, task.outputs)
        return output, [dist.irecv(t, source, dist.group.WORLD) for t in output.values() if len(t)]

    def collect(output: TeacherOutput, works: list[dist.Work | None]) -> TeacherOutput:
        for work in filter(None, works):
            work.wait()
        return {head: send(values, device) for head, values in output.items()}

    return starmap(collect, [ask(batch) for batch in batches])

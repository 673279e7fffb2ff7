"""The teacher on the job's last ranks: a pipeline of stages that works ahead of the students.

Every stage reads the students' batches for itself, so only activations travel. They go from host
to host, where sending needs nothing of either device.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import starmap

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.bert.batch import Batch
from codistill.data.loader import Request
from codistill.training.feed import micro_batches, positions, request
from codistill.training.job.monitor import Monitor
from codistill.training.plan import Plan
from codistill.training.precision import DTYPES
from codistill.training.snapshots.format import Position
from codistill.training.teacher.choice import Teacher, open_teacher
from codistill.training.teacher.lesson import Lesson
from codistill.training.teacher.stage import Stage
from codistill.transfer import send

_STEPS_AHEAD = 2
_BATCHES_BETWEEN_STAGES = 2


class TeacherRank:
    def __init__(self, plan: Plan, device: torch.device, monitor: Monitor) -> None:
        assert plan.teacher is not None
        self.plan, self.device, self.monitor = plan, device, monitor
        self.rank, stages = dist.get_rank(), plan.options.teacher_ranks
        model = open_teacher(plan.teacher.origin, plan.options).model()
        index = self.rank - (dist.get_world_size() - stages)
        self.stage = Stage(model, plan.teacher.precision, index, stages)
        model.to(device)
        self._unreceived: deque[list[dist.Work]] = deque()

    def serve(self) -> None:
        plan = self.plan
        requests = (each for at in positions(plan) for each in _orders(plan, at))
        with closing(micro_batches(plan, requests, self.device)) as meals:
            for at in positions(plan):
                if not self.monitor.may_begin(at.step + 1):
                    break
                if self.stage.last:
                    self._make_room(_STEPS_AHEAD)
                for students in _orders(plan, at).values():
                    self.monitor.waiting_for("its batch from the shards")
                    for batch in next(meals).batches:
                        self._pass_on(batch, students)
        self._make_room(1)

    def _pass_on(self, batch: Batch, students: Sequence[int]) -> None:
        self.monitor.waiting_for("the teacher's layers")
        stage, x = self.stage, None
        if not stage.first:
            x = torch.empty(len(batch.input_ids), stage.model.config.hidden_size)
            dist.recv(x, self.rank - 1, dist.group.WORLD)
            x = send(x, self.device)
        if stage.last:
            messages, ranks = list(stage.teach(batch, x).values()), students
        else:
            messages, ranks = [stage.encode(batch, x).float()], [self.rank + 1]
            self._make_room(_BATCHES_BETWEEN_STAGES)
        for message in (each.cpu() for each in messages if each.numel()):
            works = (dist.isend(message, rank, dist.group.WORLD) for rank in ranks)
            self._unreceived[-1] += filter(None, works)

    def _make_room(self, most: int) -> None:
        """Start a new group of messages, once at most `most` will be on their way."""
        self.monitor.waiting_for("the teacher's output to be taken")
        while len(self._unreceived) >= most:
            for work in self._unreceived.popleft():
                work.wait()
        self._unreceived.append([])


def _orders(plan: Plan, at: Position) -> dict[Request, list[int]]:
    """A step's batches, and the ranks that wait for each. Teams may share one."""
    orders: dict[Request, list[int]] = {}
    for n, team in enumerate(plan.options.job_teams):
        for rank in range(plan.team_size):
            orders.setdefault(request(plan, at, team, rank), []).append(n * plan.team_size + rank)
    return orders


def receive(teacher: Teacher, batches: Sequence[Batch], device: torch.device) -> Iterator[Lesson]:
    """A student's side. It asks for the whole step at once, and waits for each as it is needed."""
    source, dtype = dist.get_world_size() - 1, DTYPES[teacher.precision]

    def ask(batch: Batch) -> tuple[dict[str, Tensor], list[dist.Work | None]]:
        shapes = {
            "mlm": (len(batch.masked_lm_ids), teacher.config.hidden_size),
            "nsp": (batch.sequences, 2),
        }
        lesson = {head: torch.empty(shapes[head], dtype=dtype) for head in teacher.heads}
        return lesson, [dist.irecv(t, source, dist.group.WORLD) for t in lesson.values() if len(t)]

    def collect(lesson: Lesson, works: list[dist.Work | None]) -> Lesson:
        for work in filter(None, works):
            work.wait()
        return {head: send(values, device) for head, values in lesson.items()}

    return starmap(collect, [ask(batch) for batch in batches])

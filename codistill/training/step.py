"""One team's replica, and one step of its training.

A step has two pieces: the passes over a micro-batch, and the update. Neither waits for the device
or reads a Python value that changes, so a GPU replays them. Collectives come between them.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.codistillation.codistiller import Codistiller
from codistill.codistillation.source import TargetSource
from codistill.losses import Divergence, Term, head_loss
from codistill.losses.logits import shard_of
from codistill.metrics.meter import LOSSES, StepResult
from codistill.metrics.peaks import peak_flops
from codistill.metrics.timers import Timers
from codistill.models.batch import PREDICTIONS, TOKENS, Batch, Shape
from codistill.ops.replay import Replayed
from codistill.optim.ema import MovingAverage
from codistill.optim.optimizer import Optimizer
from codistill.optim.precision import LossScale, autocast
from codistill.parallel.gradients import GradientReducer
from codistill.parallel.replica import Replica
from codistill.sync.base import ParameterSync
from codistill.teacher.output import TeacherOutput, as_teacher_output
from codistill.teacher.source import LargerModel, Teacher
from codistill.training.task_loss import TaskLoss

_RUINED = 1e30  # Stands for a loss of NaN, which JSON cannot hold.


class StepBatch(NamedTuple):
    """This rank's data for one step."""

    micro_batches: Sequence[Batch]
    teacher_outputs: Sequence[TeacherOutput] = ()
    """For each of those, if the teacher is cached."""
    flops: float = 0.0
    larger_outputs: Sequence[TeacherOutput] = ()
    """For each of those, what the family's next larger model has just predicted."""


class Distillation(NamedTuple):
    source: TargetSource
    divergence: Divergence
    heads: Sequence[str]
    loss: str
    """Its name in `LOSSES`."""


@dataclass(kw_only=True)
class TrainModule:
    """The keys of `distillations` and `syncs` are the prefixes of their state in a snapshot."""

    replica: Replica
    optimizer: Optimizer
    average: MovingAverage | None
    loss_scale: LossScale
    precision: str
    loss_weights: Mapping[str, float]
    distillations: Mapping[str, Distillation]
    syncs: Mapping[str, ParameterSync]
    codistiller: Codistiller
    teacher: Teacher | None
    timers: Timers
    task: TaskLoss | None = None
    larger: LargerModel | None = None
    """In a family, the next larger model."""
    has_smaller: bool = False

    def __post_init__(self) -> None:
        self.model, self.teams = self.replica.model, self.replica.teams
        self.parameters, self.device = self.optimizer.parameters, self.loss_scale.value.device
        self._peak_flops = peak_flops(self.device, self.precision)
        sources = {name: each.source for name, each in self.distillations.items()}
        self._exchanges: dict[str, TargetSource | ParameterSync] = {**sources, **self.syncs}
        self._bytes_counted, self._reducer = 0, None
        # Even where split layers give a group's ranks the same gradients for a whole weight, it is
        # averaged over the team. A GPU's sums are not always repeatable, so the copies would drift.
        if self.teams.team_size > 1:
            self._reducer = GradientReducer(
                self.parameters, self.model.layers, self.teams.team_group
            )
        with self.device:
            self._lr = torch.zeros(())
            self._counts = torch.zeros(len(Shape._fields), dtype=torch.int64)
            self._sums = torch.zeros(len(Shape._fields), len(LOSSES))
        self.passed_on = StepBatch(())
        """If it `has_smaller`, the last step's batch with all that that model learns from."""
        self._passes: Callable[..., TeacherOutput] = self._run_passes
        self._update: Callable[[], Tensor] = self._run_update
        if self.replica.dims.replays:
            self._passes, self._update = Replayed(self._passes), Replayed(self._update)

    def step(self, data: StepBatch, lr: float) -> StepResult:
        """One update. The host never waits for the device."""
        batches = data.micro_batches
        self._team_sum(torch.sum(torch.stack([b.counts for b in batches]), 0, out=self._counts))
        taught = self.teacher.outputs(batches, data.teacher_outputs) if self.teacher else ()
        lessons = []
        with self.parameters.lowered():
            for n, (batch, *given) in enumerate(zip_longest(batches, taught, data.larger_outputs)):
                reduces = self._reducer is not None and n == len(batches) - 1
                own = self._passes(batch, *given, reduces, self._settle_targets(batch))
                if self.has_smaller:  # The next replay would overwrite them.
                    lessons.append([_cloned(given[0] or {}), _cloned(own)])
        if lessons:
            teachers, larger = zip(*lessons, strict=True)
            self.passed_on = data._replace(teacher_outputs=teachers, larger_outputs=larger)
        if self._reducer:
            self._reducer.finish()
            self.replica.reduce_split_gradients()
        with self.timers("optimizer"):
            self._lr.fill_(lr)
            figures = self._update()
        with self.timers("exchange"):
            for exchange in self._exchanges.values():
                exchange.step()

        sent = figures.new_full((1,), self._newly_sent())
        totals = self._team_sum(torch.cat((figures[1:], sent)))
        shards, grad_norm = self.replica.dims.layer_shards, figures[0]
        ideal = data.flops / shards / self._peak_flops if self._peak_flops else 0.0
        tokens = self._counts[TOKENS] // shards
        return StepResult(totals[:-1], grad_norm, tokens, totals[-1], ideal)

    def _run_passes(
        self,
        batch: Batch,
        teacher_output: TeacherOutput,
        larger_output: TeacherOutput | None,
        reduces: bool,
        targets: Hashable,
    ) -> TeacherOutput:
        """Add to the gradients and to the losses' sums. Other `targets` need another graph."""
        # Each loss is a sum over rows, divided by the team's rows in the whole step. So neither
        # accumulation nor the number of ranks changes it. The replica divides by the team's size.
        scales = self.loss_scale.value * self.teams.team_size / self._counts.clamp(min=1)
        if self.teacher:
            self.teacher.latest = teacher_output
        if self.larger:
            self.larger.latest = larger_output or {}
        states = self.teacher is not None and self.teacher.gives_states
        overlap = self._reducer.overlapping() if self._reducer and reduces else nullcontext()
        with overlap, autocast(self.device, self.precision):
            outputs = self.model(batch, states=states)
        loss = self._loss(outputs, batch, scales)
        # A graph must end on the thread on which it began.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        return as_teacher_output(outputs) if self.has_smaller else {}

    def _run_update(self) -> Tensor:
        """Returns the gradients' norm, and then this rank's share of each loss."""
        grad_norm = self.optimizer.step(self._lr, self.loss_scale.value)
        self.loss_scale.update(~grad_norm.isfinite())
        if self.average:
            self.average.step()
        means = (self._sums.double() / self._counts.clamp(min=1)[:, None]).sum(0)
        self._sums.zero_()
        return torch.cat((grad_norm[None].double(), means))

    def _loss(self, outputs: dict[str, Any], batch: Batch, scales: Tensor) -> Tensor:
        sums = list(self.task.sums(outputs["task"], batch, self._taught) if self.task else ())
        if self.teacher and self.loss_weights.get("hidden_loss"):
            kind = TOKENS if self.teacher.gives_states else PREDICTIONS
            with autocast(self.device, self.precision):
                error = self.teacher.hidden_loss(outputs, batch.counts[kind])
            sums.append(("hidden_loss", kind, error))
        totals = [] if self.task else self._head_losses(outputs, batch, scales)
        for name, kind, value in sums:
            self._sums[kind, LOSSES.index(name)].add_(value.detach())
            totals.insert(0, value * scales[kind] * self.loss_weights[name])
        return reduce(torch.add, totals)

    @property
    def _taught(self) -> dict[str, Tensor]:
        """By the name of its loss, each teaching model's output for the task."""
        sources = {"teacher_loss": self.teacher, "peer_loss": self.larger}
        return {name: each.latest["task"] for name, each in sources.items() if each and each.latest}

    def _head_losses(self, outputs: dict[str, Any], batch: Batch, scales: Tensor) -> list[Tensor]:
        distillations, totals = self.distillations.values(), []
        with autocast(self.device, self.precision):
            targets = [
                each.source.targets({head: outputs[head] for head in each.heads}, batch)
                for each in distillations
            ]
        for n, head in enumerate(self.model.heads):
            shard, task = shard_of(outputs[head]), f"{head}_loss"
            labels = shard.all_rows(batch.labels[head])
            terms = {task: Term.of_labels(labels, self.loss_weights[task])}
            for each, found in zip(distillations, targets, strict=True):
                if found.get(head):
                    terms[each.loss] = Term(found[head], each.divergence)
            loss = head_loss(outputs[head], list(terms.values()), scales[n], final=True)
            # Every shard has the sums of all the batches in its group.
            share = 1 / max(1, shard.size // self.replica.dims.layer_shards)
            for name, value in zip(terms, loss.sums, strict=True):
                self._sums[n, LOSSES.index(name)].add_(value, alpha=share)
            totals.append(loss.total)
        return totals

    def _settle_targets(self, batch: Batch) -> Hashable:
        def outputs(heads: Sequence[str]) -> dict[str, Any]:
            # The step's own pass must get the dropout masks that it would get without this one.
            with torch.random.fork_rng([] if self.device.type == "cpu" else [self.device]):
                return {head: each for head, each in self.model(batch).items() if head in heads}

        sources = self.distillations.values()
        with autocast(self.device, self.precision):
            return tuple(
                each.source.settle(batch, partial(outputs, each.heads)) for each in sources
            )

    def _newly_sent(self) -> int:
        before = self._bytes_counted
        self._bytes_counted = sum(each.bytes_sent for each in self._exchanges.values())
        return self._bytes_counted - before

    def _team_sum(self, values: Tensor) -> Tensor:
        if self.teams.team_size > 1:
            dist.all_reduce(values, group=self.teams.team_group)
        return values

    @torch.no_grad()
    def loss_on(self, batch: Batch) -> float:
        """The masked-LM loss of the weights that are being trained, with no dropout."""
        self.model.eval()
        with autocast(self.device, self.precision), self.parameters.lowered():
            logits = self.model(batch)["mlm"]
        labels = shard_of(logits).all_rows(batch.labels["mlm"])
        total = head_loss(logits, [Term.of_labels(labels, 1.0)], 1.0).sums[0]
        self.model.train()
        self.replica.reshard()
        return float(total.nan_to_num(_RUINED) / (labels >= 0).sum().clamp(min=1))

    @property
    def stateful(self) -> dict[str, Any]:
        """Besides the model, all that a snapshot holds. Sharded tensors are DTensors."""
        parts = {"optimizer": self.optimizer, "loss_scale": self.loss_scale, **self._exchanges}
        return parts | ({"ema": self.average} if self.average else {})

    @property
    def saved_weights(self) -> dict[str, Tensor]:
        """The model that others will open, which is the moving average if there is one."""
        return self.model.state_dict() | (self.average.by_name if self.average else {})

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around forward passes of that model, with no backward."""
        with self.average.applied() if self.average else nullcontext(), self.parameters.lowered():
            yield
            self.replica.reshard()


def _cloned(output: TeacherOutput) -> TeacherOutput:
    return {name: values.clone() for name, values in output.items()}

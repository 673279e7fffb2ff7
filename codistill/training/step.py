"""One team's replica, and one step of its training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.distill.codistiller import Codistiller
from codistill.distill.source import TargetSource
from codistill.losses import Divergence, Term, head_loss
from codistill.losses.logits import shard_of
from codistill.metrics.meter import LOSSES, StepResult
from codistill.metrics.peaks import peak_flops
from codistill.metrics.timers import Timers
from codistill.models.batch import Batch
from codistill.models.flops import training_flops
from codistill.ops.transfer import send
from codistill.optim.ema import MovingAverage
from codistill.optim.optimizer import Optimizer
from codistill.optim.precision import LossScale, autocast
from codistill.parallel.replica import Replica
from codistill.sync.base import ParameterSync
from codistill.teacher.output import TeacherOutput
from codistill.teacher.source import Teacher

# A loss is a mean over masked tokens, sequences or all tokens. The first two are the heads' rows.
_MASKED_TOKENS, _SEQUENCES, _ALL_TOKENS = range(3)
_RUINED = 1e30  # Stands for a loss of NaN, which JSON cannot hold.


class StepBatch(NamedTuple):
    """This rank's data for one step."""

    micro_batches: Sequence[Batch]
    teacher_outputs: Sequence[TeacherOutput] = ()
    """For each of those, if the teacher is cached."""
    upcoming: Batch | None = None
    """The next step's first, on which peers may work while gradients are reduced."""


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
    _bytes_counted: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.model, self.teams = self.replica.model, self.replica.teams
        self.device = self.loss_scale.value.device
        self._peak_flops = peak_flops(self.device, self.precision)
        sources = {name: each.source for name, each in self.distillations.items()}
        self._exchanges: dict[str, TargetSource | ParameterSync] = {**sources, **self.syncs}

    def step(self, data: StepBatch, lr: float) -> StepResult:
        """One update. The host never waits for the device."""
        batches = data.micro_batches
        sizes = [[len(b.masked_lm_ids), b.sequences, len(b.input_ids)] for b in batches]
        counts = self._team_sum(send(torch.tensor(sizes).sum(0), self.device))
        # Each loss is a sum over rows, divided by the team's rows in the whole step. So neither
        # accumulation nor the number of ranks changes it. The replica divides by the team's size.
        shares = 1 / counts.clamp(min=1)
        scales = shares * self.loss_scale.value * self.teams.team_size
        sums = torch.zeros(3, len(LOSSES), device=self.device)  # [kind of row, loss]
        if self.teacher:
            self.teacher.begin_step(batches, data.teacher_outputs)
        for index, batch in enumerate(batches, 1):
            with self.replica.micro_batch(last := index == len(batches)):
                loss = self._loss(batch, scales, sums)
                if last and data.upcoming:
                    with autocast(self.device, self.precision):
                        self.codistiller.prefetch(data.upcoming, during=loss)
                loss.backward()
        with self.timers("optimizer"):
            grad_norm = self.optimizer.step(lr, self.loss_scale.value)
            self.loss_scale.update(skipped := ~grad_norm.isfinite())
            if self.average:
                self.average.step()
        with self.timers("exchange"):
            for exchange in self._exchanges.values():
                exchange.step()

        means = (sums * shares[:, None]).double().sum(0)
        totals = self._team_sum(torch.cat((means, means.new_full((1,), self._newly_sent()))))
        tokens = counts[2] // self.replica.dims.layer_shards
        ideal = self._ideal_seconds(batches)
        return StepResult(totals[:-1], grad_norm, tokens, totals[-1], skipped, ideal)

    def _loss(self, batch: Batch, scales: Tensor, sums: Tensor) -> Tensor:
        distillations, totals = self.distillations.values(), []
        states = self.teacher is not None and not self.teacher.has_head
        with autocast(self.device, self.precision):
            outputs = self.replica.module(batch, states=states)
            targets = [
                each.source.targets({head: outputs[head] for head in each.heads}, batch)
                for each in distillations
            ]
            if self.teacher and (weight := self.loss_weights.get("hidden_loss")):
                error = self.teacher.hidden_loss(outputs)
                kind = _ALL_TOKENS if states else _MASKED_TOKENS
                sums[kind, LOSSES.index("hidden_loss")] += error.detach()
                totals.append(error * scales[kind] * weight)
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
                sums[n, LOSSES.index(name)].add_(value, alpha=share)
            totals.append(loss.total)
        return reduce(torch.add, totals)

    def _ideal_seconds(self, batches: Sequence[Batch]) -> float:
        if not self._peak_flops or not self.model.config.unpadded:
            return 0.0
        flops = sum(training_flops(self.model.config, batch) for batch in batches)
        return flops / self.replica.dims.layer_shards / self._peak_flops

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
        with autocast(self.device, self.precision):
            logits = self.model(batch)["mlm"]
        labels = shard_of(logits).all_rows(batch.labels["mlm"])
        total = head_loss(logits, [Term.of_labels(labels, 1.0)], 1.0).sums[0]
        self.model.train()
        self.replica.reshard()
        return float(total.nan_to_num(_RUINED)) / max(1, len(labels))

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
        with self.average.applied() if self.average else nullcontext():
            yield
            self.replica.reshard()

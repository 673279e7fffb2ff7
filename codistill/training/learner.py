"""One team's replica, and one step of its training."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from codistill.bert.base import Bert
from codistill.bert.batch import Batch
from codistill.data.rows import Rows
from codistill.losses import Term, head_loss
from codistill.losses.logits import shard_of
from codistill.training.layout import Layout, Replica
from codistill.training.optimizer import Optimizer
from codistill.training.options import TrainOptions
from codistill.training.partners import Partners
from codistill.training.precision import LossScale, autocast
from codistill.training.stopwatch import Stopwatch
from codistill.training.teacher.lesson import Lesson
from codistill.training.teacher.tutor import Tutor
from codistill.transfer import send


class StepResult(NamedTuple):
    """Figures for the whole team. They stay on the device."""

    losses: Tensor
    """In the order of `LOSSES`, before their weights."""
    tokens: Tensor
    bytes_sent: Tensor
    skipped: Tensor


LOSSES = ("mlm_loss", "nsp_loss", "peer_loss", "teacher_loss", "hidden_loss")


class Learner:
    """`model` is whole, and the same on every rank of the team."""

    def __init__(
        self,
        model: Bert,
        layout: Layout,
        options: TrainOptions,
        precision: str,
        partners: Partners,
        tutor: Tutor | None = None,
    ) -> None:
        self.model, self.teams, self.device = layout.place(model), layout.teams, layout.device
        self.options, self.precision = options, precision
        self.partners, self.tutor = partners, tutor
        model.checkpoint_activations = options.checkpoint_activations
        extras = dict(tutor.named_parameters("tutor")) if tutor else {}
        self.replica = Replica(model, layout, list(extras.values()))
        if isinstance(self.replica.module, DistributedDataParallel):
            self._settle_buckets()
        self.clock = Stopwatch()
        self.co = partners.codistiller(model, layout, self.clock)
        self.outer = partners.diloco(model, layout.teams)
        self.divergence = options.exchange.divergence
        weights = dict(model.named_parameters()) | extras
        self.optimizer = Optimizer(weights, options, self.teams.team_group)
        fp16 = precision == "fp16"
        scale = (options.loss_scale or options.init_loss_scale) if fp16 else 1
        self.loss_scale = LossScale(scale, dynamic=fp16 and not options.loss_scale).to(self.device)
        self._bytes_counted = 0

    def step(
        self,
        batches: Sequence[Batch],
        rate: float,
        upcoming: Batch | None = None,
        lessons: Iterable[Lesson] = (),
    ) -> StepResult:
        """One update from this rank's micro-batches. The host never waits for the device.

        `upcoming` is the next step's first, on which peers may work while gradients reduce.
        """
        sizes = [[len(b.masked_lm_ids), b.sequences, len(b.input_ids)] for b in batches]
        counts = self._team_sum(send(torch.tensor(sizes).sum(0), self.device))
        # Each loss is a sum over rows, divided by the team's rows in the whole step. So neither
        # accumulation nor the number of ranks changes it. The replica divides by the team's size.
        shares = 1 / counts[:2].clamp(min=1)
        scales = shares * self.loss_scale.value * self.teams.team_size
        sums = torch.zeros(2, 4, device=self.device)  # [head, (task, peers, teacher, hidden)]
        lessons = iter(lessons)
        for index, batch in enumerate(batches, 1):
            with self.replica.micro_batch(last := index == len(batches)):
                loss = self._loss(batch, lessons, scales, sums)
                if last and upcoming and self.partners.works_ahead:
                    with autocast(self.device, self.precision):
                        self.co.prefetch(upcoming, during=loss)
                loss.backward()
        with self.clock("optimizer"):
            skipped = self.optimizer.step(rate, self.loss_scale.value)
            self.loss_scale.update(skipped)
        with self.clock("exchange"):
            self.co.step()
            if self.outer:
                self.outer.step()

        means = (sums * shares[:, None]).double()
        sent = means.new_full((1,), self._newly_sent())
        totals = self._team_sum(torch.cat((means[:, 0], means[:, 1:].sum(0), sent)))
        return StepResult(totals[:-1], counts[2], totals[-1], skipped)

    def _loss(
        self, batch: Batch, lessons: Iterator[Lesson], scales: Tensor, sums: Tensor
    ) -> Tensor:
        with autocast(self.device, self.precision):
            outputs = self.replica.module(batch)
            common = {head: outputs[head] for head in self.partners.common_heads}
            peers = self.co.targets(common, batch)
        totals, taught, options = [], {}, self.options
        if self.tutor:
            lesson, mlm = next(lessons), outputs["mlm"]
            taught = self.tutor.targets(lesson, mlm.shard)
            if options.hidden_weight:
                with autocast(self.device, self.precision):
                    error = self.tutor.hidden_loss(mlm.shard.own_rows(mlm.hidden), lesson)
                sums[0, 3] += error.detach()
                totals.append(error * scales[0] * options.hidden_weight)
        for n, head in enumerate(self.model.heads):
            shard = shard_of(outputs[head])
            terms = [
                Term.of_labels(shard.all_rows(batch.labels[head]), options.task_weight),
                Term(peers.get(head, []), self.divergence),
                Term(taught.get(head, []), options.teacher_divergence),
            ]
            loss = head_loss(outputs[head], terms, scales[n])
            sums[n, :3] += loss.sums / shard.size  # Every shard has the sums of all their rows.
            totals.append(loss.total)
        return torch.stack(totals).sum()

    def _newly_sent(self) -> int:
        before = self._bytes_counted
        self._bytes_counted = self.co.bytes_sent + (self.outer.bytes_sent if self.outer else 0)
        return self._bytes_counted - before

    def _team_sum(self, values: Tensor) -> Tensor:
        if self.teams.team_size > 1:
            dist.all_reduce(values, group=self.teams.team_group)
        return values

    def _settle_buckets(self) -> None:
        """DDP regroups its gradients after its first pass, which reorders their sums.

        Spending that pass on a dummy makes the first step of a resumed run like any other.
        """
        batch = Batch.pack(*Rows.filler()).to(self.device)
        losses = [
            head_loss(logits, [Term.of_labels(batch.labels[head])], 0).total
            for head, logits in self.replica.module(batch).items()
        ]
        torch.autograd.backward(losses)
        self.model.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """Everything but the model's weights. Sharded tensors are DTensors."""
        return {
            f"{name}.{key}": value
            for name, part in self._parts().items()
            for key, value in part.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """From whole tensors, whatever layout saved them."""
        chosen = self.loss_scale.value.clone()
        for name, part in self._parts().items():
            prefix = f"{name}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            if own:
                part.load_state_dict(own)
        if not self.loss_scale.dynamic:
            self.loss_scale.value.copy_(chosen)

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "optimizer": self.optimizer,
            "loss_scale": self.loss_scale,
            "codistiller": self.co,
        }
        parts |= {"diloco": self.outer} if self.outer else {}
        learns = self.tutor is not None and self.tutor.projection is not None
        return parts | ({"tutor": self.tutor} if learns else {})

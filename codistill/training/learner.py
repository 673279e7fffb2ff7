"""One team's replica, and one step of its training."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from codistill import Codistiller, Teams, flat_dist_call
from codistill.bert.base import Bert
from codistill.bert.batch import Batch, send
from codistill.exchange.codistiller import peer_divergence
from codistill.host import limit_kernel_caches, reuse_freed_memory
from codistill.losses import Divergence, head_loss
from codistill.training.optimizer import Optimizer
from codistill.training.options import TrainOptions
from codistill.training.precision import LossScale, autocast


class StepResult(NamedTuple):
    """Figures for the whole team. They stay on the device."""

    mlm_loss: Tensor
    nsp_loss: Tensor
    distillation_loss: Tensor
    tokens: Tensor
    bytes_sent: Tensor
    skipped: Tensor


class Learner:
    def __init__(self, model: Bert, teams: Teams, options: TrainOptions, precision: str) -> None:
        self.model, self.teams, self.precision = model, teams, precision
        self.device = next(model.parameters()).device
        if self.device.type == "cpu":
            reuse_freed_memory()
            limit_kernel_caches()
        model.checkpoint_activations = options.checkpoint_activations
        self.replica: nn.Module = model
        if teams.team_size > 1:
            flat_dist_call(model.parameters(), dist.broadcast, (teams.leader, teams.dp_group))
            self.replica = DistributedDataParallel(
                model, process_group=teams.dp_group, init_sync=False, gradient_as_bucket_view=True
            )
            self._settle_buckets()
        self.co = Codistiller(
            self.replica,
            teams,
            mode=options.online_distillation,
            burnin_steps=options.burnin_steps,
            every=options.distillation_steps,
            peer_dropout=options.peer_dropout,
        )
        self.divergence = peer_divergence(
            options.distillation_loss, options.distillation_weight, options.distillation_temperature
        )
        self.optimizer = Optimizer(model, options)
        fp16 = precision == "fp16"
        scale = (options.loss_scale or options.init_loss_scale) if fp16 else 1
        self.loss_scale = LossScale(scale, dynamic=fp16 and not options.loss_scale).to(self.device)

    def step(self, batches: Sequence[Batch], rate: float) -> StepResult:
        """One update from this rank's micro-batches. The host never waits for the device."""
        bytes_before = self.co.bytes_sent
        sizes = [[len(b.masked_lm_ids), b.sequences, len(b.input_ids)] for b in batches]
        counts = self._team_sum(send(torch.tensor(sizes).sum(0), self.device))
        # Each loss is a sum over rows, divided by the team's rows in the whole step. So neither
        # accumulation nor the number of ranks changes it. DDP then divides by the team's size.
        shares = 1 / counts[:2].clamp(min=1)
        scales = shares * self.loss_scale.value * self.teams.team_size
        sums = torch.zeros(2, 2, device=self.device)  # [head, task or distillation]
        for index, batch in enumerate(batches, 1):
            with self._reducing(index == len(batches)):
                self._accumulate(batch, scales, sums)
        skipped = self.optimizer.step(rate, self.loss_scale.value)
        self.loss_scale.update(skipped)
        self.co.step()

        task, distillation = (sums * shares[:, None]).double().T
        sent = task.new_full((1,), self.co.bytes_sent - bytes_before)
        mlm, nsp, distilled, sent = self._team_sum(
            torch.cat((task, distillation.sum(0, True), sent))
        )
        return StepResult(mlm, nsp, distilled, counts[2], sent, skipped)

    def _accumulate(self, batch: Batch, scales: Tensor, sums: Tensor) -> None:
        with autocast(self.device, self.precision):
            outputs = self.replica(batch)
            targets = self.co.targets(outputs, batch)
        totals = []
        for n, head in enumerate(self.model.heads):
            labels = batch.labels[head]
            loss = head_loss(outputs[head], labels, targets[head], self.divergence, scales[n])
            sums[n] += torch.stack((loss.task, loss.distillation))
            totals.append(loss.total)
        del outputs, targets  # Logits that were traded need not last through the backward pass.
        torch.autograd.backward(totals)

    def _reducing(self, now: bool) -> Any:
        wait = isinstance(self.replica, DistributedDataParallel) and not now
        return self.replica.no_sync() if wait else nullcontext()  # type: ignore[operator]

    def _team_sum(self, values: Tensor) -> Tensor:
        if self.teams.team_size > 1:
            dist.all_reduce(values, group=self.teams.dp_group)
        return values

    def _settle_buckets(self) -> None:
        """DDP regroups its gradients after its first pass, which reorders their sums.

        Spending that pass on a dummy makes the first step of a resumed run like any other.
        """
        zeros = np.zeros((1, 1), int)
        batch = Batch.pack(zeros, zeros, np.array([1]), zeros, zeros[0]).to(self.device)
        outputs = self.replica(batch)
        losses = [head_loss(outputs[h], batch.labels[h], [], Divergence(), 0) for h in outputs]
        torch.autograd.backward([loss.total for loss in losses])
        self.model.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """Everything but the model's weights. It is the same on every rank of the team."""
        return {
            f"{name}.{key}": value
            for name, part in self._parts().items()
            for key, value in part.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        chosen = self.loss_scale.value.clone()
        for name, part in self._parts().items():
            prefix = f"{name}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            part.load_state_dict(own)
        if not self.loss_scale.dynamic:
            self.loss_scale.value.copy_(chosen)

    def _parts(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "loss_scale": self.loss_scale, "codistiller": self.co}

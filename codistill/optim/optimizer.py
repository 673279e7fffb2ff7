"""What all optimizers share: unscaling, clipping, skipping a bad step, and their saved form."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from codistill.distributed.dtensor import local, part_for, sharded_like
from codistill.optim.config import OPTIMIZERS, OptimizerConfig
from codistill.optim.parameters import Parameters, Stack


class Update(NamedTuple):
    """One step's numbers. They are tensors on the device, so that the step can be replayed."""

    lr: Tensor
    divisor: Tensor
    """Gradients are yet to be divided by this, which unscales and clips them."""
    skipped: Tensor
    """1 if the gradients are not finite, in which case nothing may change. Otherwise 0."""


class Optimizer(ABC):
    """Of a weight that is sharded over the `team`, it sees and updates only this rank's part."""

    linear_decay = True
    """Whether its rate decays linearly by default. Each keeps its curve from older trainers."""
    stack_elements = 1 << 26
    """It updates about so many together, which bounds its scratch memory."""

    def __init__(
        self,
        parameters: Parameters,
        config: OptimizerConfig,
        team: ProcessGroup | None = None,
        precision: str = "fp32",
    ) -> None:
        self.parameters, self.config, self.precision = parameters, config, precision
        self.team = team if team and team.size() > 1 else None
        self.sharded = any(stack.values is None for stack in parameters.stacks)
        self.steps = torch.zeros((), device=parameters.values.device, dtype=torch.float32)
        """The updates so far, with the one under way."""
        self.state = {
            stack: {key: torch.zeros_like(stack.gradients) for key in self.state_keys(stack.kind)}
            for whole in parameters.stacks
            for stack in whole.split(self.stack_elements)
        }
        self._unreached: set[Tensor] = set()

    @classmethod
    @abstractmethod
    def state_keys(cls, kind: str) -> tuple[str, ...]:
        """The tensors that it keeps for each weight of this kind. They start as zeros."""

    @abstractmethod
    def update(self, stack: Stack, state: dict[str, Tensor], how: Update) -> None:
        """Move these weights. It may overwrite their gradients, and must not wait for a device."""

    def weight_decay(self, stack: Stack) -> float:
        return 0.0 if stack.kind == "vector" else self.config.weight_decay

    @torch.no_grad()
    def step(self, lr: Tensor, loss_scale: Tensor) -> Tensor:
        """Apply and clear the gradients, and return their norm. Unless finite, they go unused."""
        squares = [self.share(stack, squared_norms(stack.gradients)) for stack in self.state]
        norm = self.summed(torch.cat(squares).sum()).sqrt()
        how = Update(lr, self.divisor(norm, loss_scale), (~norm.isfinite()).float())
        self.steps += 1 - how.skipped
        with self._sparing_unreached():
            for stack, state in self.state.items():
                self.update(stack, state, how)
        self.parameters.zero_gradients()
        return norm / loss_scale

    def divisor(self, norm: Tensor, loss_scale: Tensor) -> Tensor:
        most = self.config.max_grad_norm
        return torch.maximum(loss_scale, norm / most) if most else loss_scale

    def whole_norms(self, stack: Stack, *stacked: Tensor) -> Tensor:
        """`[len(stacked), weights]`, of tensors that are cut as this stack's weights are."""
        return self.summed(self.share(stack, torch.stack([*map(squared_norms, stacked)]))).sqrt()

    def share(self, stack: Stack, squares: Tensor) -> Tensor:
        """A part that several of the team's ranks hold must still count once in their sum."""
        if not (self.sharded and self.team):
            return squares
        weight = stack.weights[0]
        shards = weight.device_mesh.size() if isinstance(weight, DTensor) else 1
        return squares * (shards / self.team.size())

    def summed(self, shares: Tensor) -> Tensor:
        if self.sharded and self.team:
            dist.all_reduce(shares, group=self.team)
        return shares

    def spare_unused_weights(self) -> None:
        """Keep the weight decay off any weight that has never had a gradient."""
        self._unreached = set(self.parameters.weights.values())
        for weight in self._unreached:
            weight.register_post_accumulate_grad_hook(self._unreached.discard)

    @contextmanager
    def _sparing_unreached(self) -> Iterator[None]:
        kept = {weight: weight.clone() for weight in self._unreached}
        yield
        for weight, values in kept.items():
            weight.copy_(values)

    def state_dict(self) -> dict[str, Tensor]:
        """`step`, the count of updates, and each parameter's other state as `KEY.NAME`."""
        saved = {"step": self.steps}
        for stack, state in self.state.items():
            for key, stacked in state.items():
                for name, weight, part in zip(stack.names, stack.weights, stacked, strict=True):
                    saved[f"{key}.{name}"] = sharded_like(part, weight)
        return saved

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """A parameter with no saved state, such as a new projection, keeps its zeros."""
        for entry, own in self.state_dict().items():
            if entry in saved:
                local(own).copy_(part_for(own, saved[entry]))


def optimizer_class(name: str) -> type[Optimizer]:
    return resolve_name(f"codistill.optim.{OPTIMIZERS[name]}")


def squared_norms(stacked: Tensor) -> Tensor:
    rows = stacked.flatten(1)
    if rows.is_cpu and rows.shape[1] > 1 << 14:  # BLAS does this several times faster than torch.
        return torch.stack([row.dot(row) for row in rows])
    return torch.linalg.vector_norm(rows, dim=1).square()

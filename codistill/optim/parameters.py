"""The owner of a model's weights, of their gradients, and of their copies at a lower precision."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from codistill.distributed.dtensor import local, sharded_like

Kind = Literal["hidden", "table", "vector"]
"""A matrix between hidden states, any other matrix, or a bias or gain."""
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Stack:
    """Weights of one kind and shape. Its tensors are `[weights, *shape of this rank's part]`."""

    kind: Kind
    names: list[str]
    weights: list[Tensor]
    values: Tensor | None
    """None if the weights are sharded, since FSDP keeps their memory itself."""
    gradients: Tensor

    @property
    def parts(self) -> list[Tensor]:
        """This rank's part of each weight."""
        return [local(weight.data) for weight in self.weights]

    def beside(self, stacked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The weights paired with `stacked`, in as few pieces as their memory allows."""
        if self.values is None:
            return zip(self.parts, stacked, strict=True)
        return iter([(self.values, stacked)])

    def split(self, elements: int) -> Iterator["Stack"]:
        """Into stacks of about so many elements, which are the same on every rank."""
        most = max(1, elements // max(1, self.weights[0].numel()))
        for first in range(0, len(self.names), most):
            own = slice(first, first + most)
            values = None if self.values is None else self.values[own]
            yield Stack(self.kind, self.names[own], self.weights[own], values, self.gradients[own])


class Parameters:
    """Moves the weights into one buffer, and gives them gradients in another.

    Each parameter becomes a view, so whatever writes to it in place writes here. Weights of one
    shape follow each other in the model's order, so a layer's query, key and value are one matrix.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        hidden: Collection[str] = (),
        lowered_dtype: torch.dtype | None = None,
    ) -> None:
        """`hidden` names the matrices between hidden states. All or none require gradients."""
        self.weights, self.hidden, self._lowered_dtype = dict(weights), set(hidden), lowered_dtype
        alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for name, weight in weights.items():
            kind = "hidden" if name in self.hidden else "table" if weight.ndim > 1 else "vector"
            alike[kind, weight.shape, getattr(weight, "placements", None)].append(name)
        first = local(next(iter(weights.values())).data)
        trained = all(weight.requires_grad for weight in weights.values())
        whole = [names for (*_, placements), names in alike.items() if not placements]
        size = sum(_aligned(len(names) * weights[names[0]].numel()) for names in whole)
        self.values = first.new_zeros(size)
        self.gradients = first.new_zeros(size * trained)
        """Of the weights that are not sharded."""
        self.stacks: list[Stack] = []
        start = 0
        for (kind, _, placements), names in alike.items():
            members = [weights[name] for name in names]
            shape = torch.Size((len(names), *local(members[0].data).shape))
            if placements:
                values, gradients = None, first.new_zeros(shape if trained else 0)
            else:
                own, start = slice(start, start + shape.numel()), start + _aligned(shape.numel())
                values, gradients = self.values[own].view(shape), self.gradients[own]
                for weight, place in zip(members, values, strict=True):
                    weight.data = place.copy_(weight.data)
            if trained:
                gradients = gradients.view(shape)
                for weight, place in zip(members, gradients, strict=True):
                    weight.grad = sharded_like(place, weight)
            self.stacks.append(Stack(kind, names, members, values, gradients))
        self._lowered = self.values.to(lowered_dtype or self.values.dtype)
        self._copies = {
            weight: self._lowered.as_strided(weight.shape, weight.stride(), weight.storage_offset())
            for weight in (weights.values() if lowered_dtype else ())
            if not isinstance(weight, DTensor)
        }

    @property
    def parts(self) -> list[Tensor]:
        """All that this rank holds of the weights, in as few tensors as can be."""
        sharded = (stack for stack in self.stacks if stack.values is None)
        return [self.values, *(part for stack in sharded for part in stack.parts)]

    def gradients_of(self, weights: Set[Tensor]) -> list[Tensor]:
        """Theirs, in as few tensors as can be."""
        found = []
        for stack in self.stacks:
            runs = [
                (wanted, len([*run]))
                for wanted, run in groupby(stack.weights, weights.__contains__)
            ]
            parts = stack.gradients.split([count for _, count in runs])
            found += [part for part, (wanted, _) in zip(parts, runs, strict=True) if wanted]
        return found

    def frozen_copy(self) -> Self:
        return type(self)({n: w.detach().clone() for n, w in self.weights.items()}, self.hidden)

    def zero_gradients(self) -> None:
        sharded = (stack.gradients for stack in self.stacks if stack.values is None)
        torch._foreach_zero_([self.gradients, *sharded])

    @contextmanager
    def lowered(self) -> Iterator[None]:
        """Inside this, the weights stay as they are, and each has a copy as its `lowered`.

        The copies are all made on entering, by one kernel, so none is ever stale.
        """
        if self._lowered is not self.values:
            self._lowered.copy_(self.values)
        for weight, copy in self._copies.items():
            vars(weight)["lowered"] = copy
        try:
            yield
        finally:
            for weight in self._copies:
                del vars(weight)["lowered"]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT

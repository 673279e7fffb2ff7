"""Norms of whole tensors, from the parts that each rank holds."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from codistill.ops.transfer import send


class Norms:
    """For tensors that no rank shares with another."""

    def size(self, part: Tensor) -> int:
        """The whole tensor's elements, on which every rank agrees."""
        return part.numel()

    def whole(self, norms: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """From `[..., len(parts)]` norms of tensors that are cut as `parts` are."""
        return norms


class ShardedNorms(Norms):
    """A part that several of the team's ranks hold is still counted once."""

    def __init__(self, wholes: Mapping[Tensor, Tensor], team: ProcessGroup) -> None:
        self.wholes, self.team = wholes, team

    def size(self, part: Tensor) -> int:
        return self.wholes[part].numel()

    def whole(self, norms: Tensor, parts: Sequence[Tensor]) -> Tensor:
        shards = [_shards(self.wholes[part]) for part in parts]
        squares = norms.square() * send(torch.tensor(shards) / self.team.size(), norms.device)
        dist.all_reduce(squares, group=self.team)
        return squares.sqrt()


def _shards(tensor: Tensor) -> int:
    return tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1

"""Treating a tensor alike whether it is whole or a DTensor."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from codistill.distributed.collectives import lengthened, stack_from_ranks


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Every part, joined. All the ranks that hold one must call this."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.placements != (Shard(0),) or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.full_tensor()
    # `full_tensor` takes a collective that Gloo lacks for GPUs, and ranks that share one use Gloo.
    group = tensor.device_mesh.get_group()
    part, most = tensor.to_local(), -(-len(tensor) // group.size())
    return stack_from_ranks(lengthened(part, most), group).flatten(0, 1)[: len(tensor)]


def sharded_like(part: Tensor, like: Tensor) -> Tensor:
    """This rank's `part` of a tensor that is cut as `like` is."""
    if not isinstance(like, DTensor):
        return part
    layout = like.device_mesh, like.placements
    return DTensor.from_local(part, *layout, shape=like.shape, stride=like.stride())


def part_for(tensor: Tensor, values: Tensor) -> Tensor:
    """This rank's part of `values`, cut as `tensor` is if they are whole. Nothing is sent."""
    if isinstance(tensor, DTensor) and not isinstance(values, DTensor):
        layout = tensor.device_mesh, tensor.placements
        values = distribute_tensor(values.to(tensor.device), *layout, src_data_rank=None)
    return local(values)


@torch.no_grad()
def fill(tensor: Tensor, values: Tensor) -> None:
    """Overwrite this rank's part of `tensor` from `values`, which may be whole."""
    local(tensor).copy_(part_for(tensor, values))

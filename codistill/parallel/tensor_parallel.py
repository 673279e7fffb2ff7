"""Splitting a model over a tensor-parallel group: its vocabulary, and perhaps its layers too.

The layers are split as in Megatron-LM, by a plan for `parallelize_module`. Their weights become
DTensors, but the styles here compute on each rank's plain part. torch's own styles dispatch every
operation through DTensor, which derives and caches its sharding anew for each count of tokens,
and an unpadded batch has another count every time.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from codistill.distributed.collectives import (
    gather_rows,
    row_counts,
    sum_gradients,
    sum_own_rows,
    sum_parts,
)
from codistill.distributed.dtensor import local, sharded
from codistill.losses import LazyLogits, VocabShard
from codistill.models.base import Bert, Layer, VocabEmbedding
from codistill.ops import ops_for


class VocabParallelEmbedding(VocabEmbedding):
    """Each rank holds some tokens' rows, and applies them to every batch in the group.

    Only hidden states cross between ranks, never logits.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.group = mesh, mesh.get_group()

    def place(self, table: Tensor) -> Tensor:
        return sharded(table, self.mesh, 0)

    def embed(self, tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        counts = row_counts(tokens, self.group)
        found = self._look_up(gather_rows(tokens, counts, self.group), table)
        return sum_own_rows(found, counts, self.group), table

    def project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        hidden, shard = self._all_rows(hidden, self._first(weight), len(weight))
        return LazyLogits(hidden, local(weight), None if bias is None else local(bias), shard)

    def _all_rows(self, hidden: Tensor, first: int, classes: int) -> tuple[Tensor, VocabShard]:
        counts = tuple(row_counts(hidden, self.group))
        shard = VocabShard(self.group, first, classes, counts)
        return gather_rows(hidden, counts, self.group), shard

    def _look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        """Zeros for the tokens that other ranks hold."""
        tokens, part = tokens - self._first(table), local(table)
        nearest = tokens.clamp(0, len(part) - 1)
        return F.embedding(nearest, part) * (nearest == tokens)[:, None]

    def _first(self, table: Tensor) -> int:
        return -(-len(table) // self.group.size()) * self.group.rank()


class SharedBatchEmbedding(VocabParallelEmbedding):
    """For a group whose ranks all have the same batch, as split layers need."""

    def embed(self, tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return sum_parts(self._look_up(tokens, table), self.group), table

    def _all_rows(self, hidden: Tensor, first: int, classes: int) -> tuple[Tensor, VocabShard]:
        shard = _SharedBatchShard(self.group, first, classes, (len(hidden),) * self.group.size())
        return sum_gradients(hidden, self.group), shard


class _SharedBatchShard(VocabShard):
    def all_rows(self, own: Tensor) -> Tensor:
        return own

    def own_rows(self, everyones: Tensor) -> Tensor:
        """The same values. Each rank passes back its share of a gradient that all will sum."""
        return everyones.detach().lerp(everyones, 1 / self.size)


def split_layers(model: Bert, mesh: DeviceMesh) -> None:
    """Each layer then takes two all-reduces in its forward pass, and two in its backward pass."""
    plan = {
        "attention": _Heads(),
        "attention.input": _SharedInput(),
        "attention.query": _Colwise(),
        "attention.key": _Colwise(),
        "attention.value": _Colwise(),
        "attention.out": _Rowwise(),
        "mlp_input": _SharedInput(),
        "up": _Colwise(),
        "gate": _Colwise(),
        "mlp_dropout": _ColwiseDropout(),
        "down": _Rowwise(),
    }
    for layer in model.layers:
        if isinstance(layer, Layer):  # A teacher's stage lacks the other stages' layers.
            present = dict(layer.named_modules())
            parallelize_module(layer, mesh, {k: v for k, v in plan.items() if k in present})
            _wrap(layer, _with_local_weights)


class _SharedInput(ParallelStyle):
    """Marks what several column-wise products read, so that one all-reduce serves them all."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.forward = partial(sum_gradients, group=device_mesh.get_group())
        return module


class _Colwise(ParallelStyle):
    """Each rank computes some of the outputs."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name, _ in list(module.named_parameters()):
            _shard_parameter(module, name, device_mesh, 0)
        return module


class _Rowwise(ParallelStyle):
    """Each rank has some of the inputs, and all get the whole output. The bias stays whole."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _shard_parameter(module, "weight", device_mesh, 1)
        _wrap(module, _summed_linear, device_mesh.get_group())
        return module


class _Heads(ParallelStyle):
    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        module.heads //= device_mesh.size()
        module.part = device_mesh.get_local_rank(), device_mesh.size()
        return module


class _ColwiseDropout(ParallelStyle):
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _wrap(module, _among_all_columns, device_mesh.get_local_rank(), device_mesh.size())
        return module


def _shard_parameter(module: nn.Module, name: str, mesh: DeviceMesh, dim: int) -> None:
    weight = module.get_parameter(name)
    setattr(module, name, nn.Parameter(sharded(weight, mesh, dim), weight.requires_grad))


def _wrap(module: nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
    module.forward = partial(wrapper, module, *settings)


def _summed_linear(module: Any, group: ProcessGroup, x: Tensor) -> Tensor:
    unbiased: Any = SimpleNamespace(weight=module.weight, bias=None)
    total = sum_parts(ops_for(x).linear(x, unbiased), group)
    return total if module.bias is None else total + module.bias.to(total.dtype)


def _with_local_weights(layer: nn.Module, *arguments: Any) -> Any:
    """While it runs, the layer sees this rank's parts, and so is simply a narrower layer."""
    split = [
        (vars(module), name, weight)
        for module in layer.modules()
        for name, weight in module.named_parameters(recurse=False)
        if isinstance(weight, DTensor)
    ]
    for attributes, name, weight in split:  # An attribute hides the parameter of the same name.
        attributes[name] = weight.to_local()
    try:
        return type(layer).forward(layer, *arguments)
    finally:
        for attributes, name, _ in split:
            del attributes[name]


def _among_all_columns(dropout: Any, index: int, count: int, x: Tensor) -> Tensor:
    """These columns get the mask that they would get in the whole model."""
    if not (dropout.training and dropout.p):
        return x
    return type(dropout).forward(dropout, x.repeat(1, count)).chunk(count, 1)[index].contiguous()

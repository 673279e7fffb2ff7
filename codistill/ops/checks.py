"""Each kernel's results and gradients, against those of the reference in fp64."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from codistill.ops.reference import Heads, Objective, Ops, Scores, rotary_table
from codistill.ops.sequences import Sequences

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Of the error's norm, as a share of the right tensor's."""
_LENGTHS = (150, 64, 41, 9, 1)
_Module = TypeVar("_Module", bound=nn.Module)


class _Inputs:
    """The same random numbers at any precision, all of which bf16 holds exactly."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator, self.leaves = torch.Generator().manual_seed(0), list[Tensor]()

    def constant(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator) * scale
        return values.bfloat16().to(self.device, self.dtype)

    def variable(self, *shape: int) -> Tensor:
        self.leaves.append(self.constant(*shape).requires_grad_())
        return self.leaves[-1]

    def module(self, module: _Module) -> _Module:
        for weight in module.parameters():
            values = self.constant(*weight.shape, scale=weight[0].numel() ** -0.5)
            weight.data = values.to(torch.promote_types(self.dtype, torch.float32))
            self.leaves.append(weight)
        return module


def _attention(
    ops: Ops, new: _Inputs, size: int, window: int | None, theta: float | None
) -> Sequence[Tensor]:
    device, lengths = new.device, torch.tensor((0, *_LENGTHS))
    sequences = Sequences(
        cu_seqlens=lengths.cumsum(0).to(device, torch.int32),
        positions=torch.cat([torch.arange(length) for length in _LENGTHS]).to(device),
        max_length=max(_LENGTHS),
    )
    rotations = rotary_table(max(_LENGTHS), size, theta, device) if theta else None
    projections = [new.module(nn.Linear(32, 2 * size, bias=False)) for _ in range(3)]
    x, heads = new.variable(sum(_LENGTHS), 32), Heads(2, window, rotations=rotations)
    some = torch.arange(0, len(x), 7, device=device)
    return [ops.attention(x, projections, heads, sequences, keep) for keep in (None, some)]


def _add_norm(ops: Ops, new: _Inputs) -> Sequence[Tensor]:
    x, update, norm = new.variable(77, 96), new.variable(77, 96), new.module(nn.LayerNorm(96))
    return *ops.add_norm(x, update, norm), ops.norm(x, norm)


def _activate(ops: Ops, new: _Inputs, count: int) -> Sequence[Tensor]:
    modules = [new.module(nn.Linear(32, 200)) for _ in range(count)]
    return [ops.activate(new.variable(77, 32), "gelu", *modules)]


def _head_loss(ops: Ops, new: _Inputs) -> Sequence[Tensor]:
    """Every direction and temperature, then no target, and last a row that weighs nothing."""
    labels, scale, results = torch.arange(0, 9000, 1500, device=new.device), torch.tensor(0.5), []
    for temperature, reverse in (1, False), (1, True), (2, False), (2, True), (0, False), (0, True):
        own, target = (Scores(new.constant(len(labels), 9024, scale=3)) for _ in range(2))
        if reverse and not temperature:
            labels[0] = -1
        how = Objective(scale.to(new.device), 0.75, 0.25, temperature or 1.0, reverse)
        losses, _ = ops.head_loss(own, target if temperature else None, 9001, labels, how)
        results += [losses, own.logits[:, :9001]]
    return results


def _weight_gradient(ops: Ops, new: _Inputs) -> Sequence[Tensor]:
    total = new.constant(61, 32).to(torch.promote_types(new.dtype, torch.float32))
    for add in False, True:
        ops.weight_gradient(total, new.constant(300, 64), new.constant(300, 32), add)
    ops.add_rows(total, torch.arange(300, device=new.device) % 7, new.constant(300, 32).to(total))
    return [total]


def _muon(ops: Ops, new: _Inputs) -> Sequence[Tensor]:
    """A step that counts, and then one that is skipped."""
    weights, momentum, gradients = (
        new.constant(3, 40, 30).to(torch.promote_types(new.dtype, torch.float32)) for _ in range(3)
    )
    half, rate, zero = (weights.new_full((), value) for value in (0.5, 0.25, 0))
    ops.descend(weights, ops.nesterov(gradients, momentum, half, 0.9, new.dtype), half, rate)
    step = ops.nesterov(gradients.fill_(torch.nan), momentum, zero, 0.9, new.dtype)
    ops.descend(weights, step, half, zero)
    return weights, momentum


CASES: dict[str, Callable[[Ops, _Inputs], Sequence[Tensor]]] = {
    "attention": partial(_attention, size=64, window=None, theta=None),
    "attention, rotary in a window": partial(_attention, size=64, window=20, theta=1e4),
    "attention, narrow heads": partial(_attention, size=24, window=None, theta=1e4),
    "residual and norm": _add_norm,
    "GELU": partial(_activate, count=1),
    "GeGLU": partial(_activate, count=2),
    "cross-entropy and KL": _head_loss,
    "a table's gradient": _weight_gradient,
    "Muon": _muon,
}


def error_of(case: str, ops: Ops, device: torch.device, dtype: torch.dtype) -> float:
    """The largest among the case's results and gradients. A NaN comes out as infinity."""
    ours = _results(case, ops, device, dtype)
    right = _results(case, Ops(), torch.device("cpu"), torch.float64)
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, right, strict=True)])
    return float(errors.nan_to_num(torch.inf).max())


def _results(case: str, ops: Ops, device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    new = _Inputs(device, dtype)
    with torch.autocast(device.type, dtype if dtype.itemsize == 2 else None, dtype.itemsize == 2):
        results = CASES[case](ops, new)
    if new.leaves:
        upstream = [new.constant(*result.shape).to(result.dtype) for result in results]
        results = *results, *torch.autograd.grad(results, new.leaves, upstream)
    return (result.detach().cpu().double() for result in results)

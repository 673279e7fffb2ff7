"""Activation functions, under the names that configs give them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from codistill.ops.cpu import kernels

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


def gated(activation: Callable[[Tensor], Tensor], x: Tensor, gate: Tensor) -> Tensor:
    """`activation(x) × gate`."""
    fusable = activation is F.gelu and x.dtype in kernels.DTYPES
    if fusable and not torch.compiler.is_compiling() and kernels.suit(x):
        return _Geglu.apply(x, gate)
    return activation(x) * gate


class _Geglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        kernels.run("geglu", x.numel(), x, gate, result := torch.empty_like(x), dtype=x.dtype)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, gate = ctx.saved_tensors
        gradients = torch.empty_like(x), torch.empty_like(gate)
        tensors = x, gate, upstream.contiguous(), *gradients
        kernels.run("geglu_backward", x.numel(), *tensors, dtype=x.dtype)
        return gradients

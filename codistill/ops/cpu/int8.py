"""Matrix products in int8 on a CPU, for a forward pass that needs no gradient.

Each token and each output feature has a scale of its own. Weights are rounded afresh at every
use, which costs little beside the product, so there is no second copy to keep up to date.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from codistill.ops.cpu import kernels

_ENABLED = ContextVar("int8", default=False)


class Quantized(NamedTuple):
    levels: Tensor  # [rows, width] int8
    scales: Tensor  # [rows]


@contextmanager
def autocast() -> Iterator[None]:
    """Within this, our linear layers and lazy logits multiply in int8, and all else is fp32."""
    token = _ENABLED.set(True)
    try:
        with torch.autocast("cpu", enabled=False), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _ENABLED.reset(token)


def enabled() -> bool:
    return not torch.compiler.is_compiling() and _ENABLED.get()


def quantize(matrix: Tensor) -> Quantized:
    matrix = matrix.float().contiguous()
    result = Quantized(torch.empty_like(matrix, dtype=torch.int8), matrix.new_empty(len(matrix)))
    kernels.run("quantize", *matrix.shape, matrix, *result)
    return result


def product(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a matrix `x`."""
    levels, scales = quantize(x)
    result = torch._int_mm(levels, weight.levels.T).view(torch.float32)
    bias = None if bias is None else bias.float()
    kernels.run("dequantize", *result.shape, result, scales, weight.scales, bias)
    return result

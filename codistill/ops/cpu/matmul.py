"""Matrix products, by the faster of the two libraries that torch has for fp32 on a CPU.

torch always asks MKL, which leaves AVX-512 unused on AMD's processors. oneDNN does not. The
choice depends on the machine and the shapes, never on a timing, so a run can be repeated exactly.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.distributed.host import is_amd
from codistill.ops.cpu import blocked_matmul

PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and is_amd()
)
# Below this many multiplications, making a kernel for each new shape costs more than it saves.
SMALLEST = 1 << 26


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, where no gradient is needed."""
    if left.dtype == torch.bfloat16:
        return blocked_matmul.matmul(left, right, bias)
    with library_for(left, right):
        return F.linear(left, right.T, bias)


def weight_gradient(upstream: Tensor, x: Tensor) -> Tensor:
    """`upstream.T @ x`, where no gradient is needed."""
    if x.dtype == torch.bfloat16:
        return blocked_matmul.weight_gradient(upstream, x)
    return matmul(upstream.T, x)


def library_for(left: Tensor, right: Tensor) -> AbstractContextManager[None]:
    """Around any other of torch's products of these two, such as one that works in place."""
    return _onednn() if _suits_onednn(left, right) and _stays_fp32() else nullcontext()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a matrix `x`."""
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16:
        return _Linear.apply(*(t if t is None else t.bfloat16() for t in (x, weight, bias)))
    return (_Linear.apply if _suits_onednn(x, weight.T) else F.linear)(x, weight, bias)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        PREFERS_ONEDNN
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and left.numel() * right.shape[-1] >= SMALLEST
    )


@contextmanager
def _onednn() -> Iterator[None]:
    """Allowed to round to bf16, torch asks oneDNN, which rounds only on a processor with AMX.

    Left on, the setting would also slow down dot products and fused attention.
    """
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


@cache
def _stays_fp32() -> bool:
    """Whether `_onednn` keeps every bit here."""
    identity = torch.eye(512, dtype=torch.float32, device="cpu")
    values = torch.full_like(identity, 1 + 2**-23)
    with _onednn():
        return not torch.cpu._is_amx_tile_supported() and torch.equal(values @ identity, values)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_bias = upstream.sum(0) if ctx.needs_input_grad[2] else None
        return matmul(upstream, weight), weight_gradient(upstream, x), d_bias

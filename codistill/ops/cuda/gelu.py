"""GELU, perhaps with a gate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)


@triton.jit(do_not_specialize=["count"])
def _gelu(
    x: tensor, y: tensor, d_x: tensor, count: tensor, GATED: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Write `y`. Or, if there is a `d_x`, take `y` for the result's gradient and write that."""
    across: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    rows = (tl.program_id(0) // across * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)
    real, places = (rows < count) & (columns < WIDTH), rows * (WIDTH + GATED * WIDTH) + columns
    values = tl.load(x + places, real).to(tl.float32)
    gate = tl.load(x + places + WIDTH, real).to(tl.float32) if GATED else 1.0
    # Abramowitz and Stegun's 26.2.17, good to 1e-7, shares its exponential with the derivative.
    density = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * values * values)
    t = tl.fdiv(1.0, 1 + 0.2316419 * tl.abs(values))
    tail = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * tail))
    share = tl.where(values < 0, tail, 1 - tail)
    if d_x is None:
        tl.store(y + rows * WIDTH + columns, values * share * gate, real)
    else:
        upstream = tl.load(y + rows * WIDTH + columns, real).to(tl.float32)
        tl.store(d_x + places, upstream * gate * (share + values * density), real)
        if GATED:
            tl.store(d_x + places + WIDTH, upstream * values * share, real)


def _launch(x: Tensor, y: Tensor, d_x: Tensor | None) -> None:
    count, width = y.shape
    programs = triton.cdiv(count, _ROWS.value) * triton.cdiv(width, _COLUMNS.value)
    _gelu[programs,](x, y, d_x, count, int(x.shape != y.shape), width)


class Gelu(torch.autograd.Function):
    """If it is `gated`, the second half of each row is the gate."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gated: bool) -> Tensor:
        ctx.save_for_backward(x)
        _launch(x, y := x.new_empty(len(x), x.shape[1] // (1 + gated)), None)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        _launch(x, upstream.contiguous(), d_x := torch.empty_like(x))
        return d_x, None

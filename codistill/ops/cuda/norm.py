"""Dropout, the residual sum and a layer norm, in one pass over memory each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from codistill.ops.cuda.dropout import draw_keys, kept

ELEMENTS, PROGRAMS = 2048, 528
"""What a program takes at a time, and how many share the backward pass."""


@triton.jit
def _standardised(values: tensor, real: tensor, eps: tensor, WIDTH: tl.constexpr) -> tensor:
    centred = tl.where(real, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)[:, None]
    return centred * factor, factor


@triton.jit
def _dropped(
    values: tensor,
    keys: tensor,
    rows: tensor,
    count: tensor,
    RATE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tensor:
    if keys is not None:
        columns, row_keys = (
            tl.arange(0, values.shape[1]),
            tl.load(keys + WIDTH + rows, rows < count),
        )
        mask = kept(row_keys, tl.load(keys + columns, columns < WIDTH), RATE)
        values = tl.where(mask, values * (1 / (1 - RATE)), 0.0)
    return values


@triton.jit(do_not_specialize=["count"])
def _forward(
    x: tensor, update: tensor, gain: tensor, bias: tensor, keys: tensor,
    total: tensor, normed: tensor, count: tensor, eps: tensor,
    RATE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    places = rows.to(tl.int64)[:, None] * WIDTH + columns
    real = (rows < count)[:, None] & (columns < WIDTH)
    values = tl.load(x + places, real, 0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + places, real, 0.0).to(tl.float32)
        values += _dropped(added, keys, rows, count, RATE, WIDTH)
        values = values.to(total.dtype.element_ty)  # The backward pass sees it rounded.
        tl.store(total + places, values, real)
    result, _ = _standardised(values.to(tl.float32), real, eps, WIDTH)
    result *= tl.load(gain + columns, columns < WIDTH)
    if bias is not None:
        result += tl.load(bias + columns, columns < WIDTH)
    tl.store(normed + places, result, real)


@triton.jit(do_not_specialize=["count"])
def _backward(
    total: tensor, gain: tensor, keys: tensor, d_total: tensor, d_normed: tensor,
    d_x: tensor, d_update: tensor, sums: tensor, count: tensor, eps: tensor,
    RATE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program leaves its share of the gain's and the bias's gradients in `sums`."""
    program, columns = tl.program_id(0), tl.arange(0, PADDED)
    gains = tl.load(gain + columns, columns < WIDTH, 0.0)
    d_gain, d_bias = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    for first in range(program * ROWS, count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)
        places = rows.to(tl.int64)[:, None] * WIDTH + columns
        real = (rows < count)[:, None] & (columns < WIDTH)
        values = tl.load(total + places, real, 0.0).to(tl.float32)
        upstream = tl.load(d_normed + places, real, 0.0).to(tl.float32)
        result = 0.0 if d_total is None else tl.load(d_total + places, real, 0.0).to(tl.float32)
        standard, factor = _standardised(values, real, eps, WIDTH)
        d_gain += upstream * standard
        d_bias += upstream
        upstream *= gains
        along = standard * tl.sum(upstream * standard, 1)[:, None] + tl.sum(upstream, 1)[:, None]
        result += (upstream - along / WIDTH) * factor
        tl.store(d_x + places, result, real)
        if d_update is not None:
            tl.store(d_update + places, _dropped(result, keys, rows, count, RATE, WIDTH), real)
    sums += program * 2 * WIDTH + columns
    tl.store(sums, tl.sum(d_gain, 0), columns < WIDTH)
    tl.store(sums + WIDTH, tl.sum(d_bias, 0), columns < WIDTH)


class AddNorm(torch.autograd.Function):
    """`x + dropout(update)`, and its norm in `dtype`. fp16 could overflow, so its sum is fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor | None,
        gain: Tensor,
        bias: Tensor | None,
        eps: float,
        dropout: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        count, width = x.shape
        total, normed = x, torch.empty_like(x, dtype=dtype)
        if update is not None:
            total = torch.empty_like(x, dtype=torch.float32 if dtype == torch.float16 else dtype)
        keys = draw_keys(dropout, width + count, device=x.device)
        rows = max(1, ELEMENTS // (padded := triton.next_power_of_2(width)))
        ctx.settings = count, eps, dropout, width, padded, rows
        _forward[triton.cdiv(count, rows),](
            x, update, gain, bias, keys, total, normed, *ctx.settings
        )
        ctx.save_for_backward(total, gain, keys)
        ctx.set_materialize_grads(False)
        ctx.dtypes = x.dtype, None if update is None else update.dtype
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        (total, gain, keys), (x_dtype, update_dtype) = ctx.saved_tensors, ctx.dtypes
        d_x, d_update = torch.empty_like(total, dtype=x_dtype), None
        if keys is not None or update_dtype not in (None, x_dtype):
            d_update = torch.empty_like(total, dtype=update_dtype)
        sums = total.new_empty(PROGRAMS, 2, total.shape[1], dtype=torch.float32)
        upstream = None if d_total is None else d_total.contiguous(), d_normed.contiguous()
        _backward[PROGRAMS,](total, gain, keys, *upstream, d_x, d_update, sums, *ctx.settings)
        if update_dtype and d_update is None:
            d_update = d_x
        d_gain, d_bias = sums.sum(0)
        return d_x, d_update, d_gain, d_bias if ctx.needs_input_grad[3] else None, None, None, None

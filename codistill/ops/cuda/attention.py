"""Flash attention (Dao, 2023) over sequences that lie end to end, with windows and rotation.

A program takes one head of a block of tokens, whichever sequences they are in, so no shape depends
on how many sequences there are. No sum is atomic, so results repeat exactly.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from codistill.ops.cuda.dropout import draw_keys, kept

_LOG2_E = tl.constexpr(1.4426950408889634)
_kernel = triton.jit(do_not_specialize=["tokens", "window"])


class Tiling(NamedTuple):
    ROWS: int
    """The tokens that a program owns."""
    STEP: int
    """The other tokens that it takes at a time."""
    num_warps: int
    num_stages: int


TILINGS = {
    "forward": Tiling(64, 64, 4, 3),
    "queries": Tiling(64, 64, 4, 2),
    "keys": Tiling(64, 32, 4, 3),
}
_TILING_OF_WIDE_HEADS = Tiling(32, 16, 4, 1)  # It fits in any GPU's shared memory.


@triton.jit
def _load(
    first: tensor,
    start: tensor,
    tokens: tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tensor:
    rows = tl.arange(0, ROWS)[:, None]
    first += tl.cast(start, tl.int64) * STRIDE
    return tl.load(first + rows * STRIDE + tl.arange(0, SIZE), rows < tokens - start, 0.0)


@triton.jit
def _store(
    first: tensor, start: tensor, tokens: tensor, values: tensor, STRIDE: tl.constexpr
) -> None:
    rows = tl.arange(0, values.shape[0])[:, None]
    first += tl.cast(start, tl.int64) * STRIDE
    tl.store(first + rows * STRIDE + tl.arange(0, values.shape[1]), values, rows < tokens - start)


@triton.jit
def _dot(left: tensor, right: tensor, total: tensor = None) -> tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")


@triton.jit
def _block(
    bounds: tensor, tokens: tensor, window: tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tensor:
    """This program's head and tokens. Each token sees those from its `low` up to its `high`."""
    head, first = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * ROWS
    rows = tl.minimum(first + tl.arange(0, ROWS), tokens - 1)
    low = tl.maximum(tl.load(bounds + rows), rows - window)
    return head, first, rows, low, tl.minimum(tl.load(bounds + tokens + rows), rows + window + 1)


@triton.jit
def _masked(
    scores: tensor, start: tensor, low: tensor, high: tensor, all_from: tensor, all_until: tensor
) -> tensor:
    """Most steps lie among the tokens that the whole block sees, and need no mask."""
    if (start < all_from) | (start + scores.shape[1] > all_until):
        others = start + tl.arange(0, scores.shape[1])[None, :]
        scores = tl.where(
            (others >= low[:, None]) & (others < high[:, None]), scores, -float("inf")
        )
    return scores


@triton.jit
def _rotate(
    qkv: tensor,
    bounds: tensor,
    rotations: tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One token's queries and keys, in place."""
    token, lanes, heads = tl.program_id(0), tl.arange(0, SIZE // 2), tl.arange(0, PADDED)[:, None]
    cosines = rotations + (token - tl.load(bounds + token)) * SIZE + lanes
    cos, sin, real = tl.load(cosines), tl.load(cosines + SIZE // 2), heads < 2 * HEADS
    places = qkv + token.to(tl.int64) * 3 * HEADS * SIZE + heads * SIZE + lanes
    x, y = tl.load(places, real).to(tl.float32), tl.load(places + SIZE // 2, real).to(tl.float32)
    tl.store(places, x * cos - y * sin, real)
    tl.store(places + SIZE // 2, y * cos + x * sin, real)


@triton.jit
def _rotated_back(values: tensor, rows: tensor, bounds: tensor, rotations: tensor) -> tensor:
    if rotations is not None:
        ROWS: tl.constexpr = values.shape[0]
        HALF: tl.constexpr = values.shape[1] // 2
        cosines = (
            rotations + (rows - tl.load(bounds + rows))[:, None] * 2 * HALF + tl.arange(0, HALF)
        )
        cos, sin = tl.load(cosines), tl.load(cosines + HALF)
        x, y = values.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        turned = tl.join(x * cos + y * sin, y * cos - x * sin)
        values = turned.permute(0, 2, 1).reshape(ROWS, 2 * HALF)
    return values


@_kernel
def _forward(
    qkv: tensor, context: tensor, log_totals: tensor, bounds: tensor, keys: tensor,
    tokens: tensor, window: tensor, scale: tensor,
    RATE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS * SIZE
    head, first, rows, low, high = _block(bounds, tokens, window, HEADS, ROWS)
    all_from, all_until, factor = tl.max(low), tl.min(high), scale * _LOG2_E
    qkv += head * SIZE
    query = _load(qkv, first, tokens, 3 * WIDTH, ROWS, SIZE)
    if keys is not None:
        own_keys = tl.load(keys + head * tokens + rows)
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, SIZE], tl.float32)
    for start in range(tl.min(low), tl.max(high), STEP):
        key = _load(qkv + WIDTH, start, tokens, 3 * WIDTH, STEP, SIZE)
        scores = _masked(_dot(query, key.T), start, low, high, all_from, all_until)
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, shrink = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        if keys is not None:
            others = start + tl.arange(0, STEP)
            their_keys = tl.load(keys + (HEADS + head) * tokens + others, others < tokens)
            weights = tl.where(kept(own_keys, their_keys, RATE), weights, 0.0)
        value = _load(qkv + 2 * WIDTH, start, tokens, 3 * WIDTH, STEP, SIZE)
        result = _dot(weights, value, result * shrink[:, None])
    _store(
        context + head * SIZE, first, tokens, result * (1 / (total * (1 - RATE)))[:, None], WIDTH
    )
    real = first + tl.arange(0, ROWS) < tokens
    tl.store(log_totals + head * tokens + rows, top + tl.log2(total), real)


@_kernel
def _backward_of_queries(
    d_qkv: tensor, upstream: tensor, dots: tensor, rotations: tensor,
    qkv: tensor, context: tensor, log_totals: tensor, bounds: tensor, keys: tensor,
    tokens: tensor, window: tensor, scale: tensor,
    RATE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """It also writes the `dots` of each context with its gradient, for the next kernel."""
    WIDTH: tl.constexpr = HEADS * SIZE
    head, first, rows, low, high = _block(bounds, tokens, window, HEADS, ROWS)
    all_from, all_until, factor = tl.max(low), tl.min(high), scale * _LOG2_E
    qkv += head * SIZE
    query = _load(qkv, first, tokens, 3 * WIDTH, ROWS, SIZE)
    d_context = _load(upstream + head * SIZE, first, tokens, WIDTH, ROWS, SIZE)
    result = _load(context + head * SIZE, first, tokens, WIDTH, ROWS, SIZE)
    dot = tl.sum(result.to(tl.float32) * d_context, 1)
    tl.store(dots + head * tokens + rows, dot, first + tl.arange(0, ROWS) < tokens)
    log_total = tl.load(log_totals + head * tokens + rows)
    if keys is not None:
        own_keys = tl.load(keys + head * tokens + rows)
    d_query = tl.zeros([ROWS, SIZE], tl.float32)
    for start in range(tl.min(low), tl.max(high), STEP):
        key = _load(qkv + WIDTH, start, tokens, 3 * WIDTH, STEP, SIZE)
        value = _load(qkv + 2 * WIDTH, start, tokens, 3 * WIDTH, STEP, SIZE)
        scores, d_weights = _dot(query, key.T), _dot(d_context, value.T)
        scores = _masked(scores, start, low, high, all_from, all_until)
        if keys is not None:
            others = start + tl.arange(0, STEP)
            their_keys = tl.load(keys + (HEADS + head) * tokens + others, others < tokens)
            d_weights = tl.where(
                kept(own_keys, their_keys, RATE), d_weights * (1 / (1 - RATE)), 0.0
            )
        weights = tl.exp2(scores * factor - log_total[:, None])
        d_query = _dot(weights * (d_weights - dot[:, None]), key, d_query)
    d_query = _rotated_back(d_query * scale, rows, bounds, rotations)
    _store(d_qkv + head * SIZE, first, tokens, d_query, 3 * WIDTH)


@_kernel
def _backward_of_keys(
    d_qkv: tensor, upstream: tensor, dots: tensor, rotations: tensor,
    qkv: tensor, context: tensor, log_totals: tensor, bounds: tensor, keys: tensor,
    tokens: tensor, window: tensor, scale: tensor,
    RATE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """And of values. A token is seen by those that it sees, so the same bounds serve."""
    WIDTH: tl.constexpr = HEADS * SIZE
    head, first, rows, low, high = _block(bounds, tokens, window, HEADS, ROWS)
    all_from, all_until, factor = tl.max(low), tl.min(high), scale * _LOG2_E
    qkv, d_qkv = qkv + head * SIZE, d_qkv + head * SIZE
    key = _load(qkv + WIDTH, first, tokens, 3 * WIDTH, ROWS, SIZE)
    value = _load(qkv + 2 * WIDTH, first, tokens, 3 * WIDTH, ROWS, SIZE)
    if keys is not None:
        own_keys = tl.load(keys + (HEADS + head) * tokens + rows)
    d_key, d_value = tl.zeros([ROWS, SIZE], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
    for start in range(tl.min(low), tl.max(high), STEP):
        query = _load(qkv, start, tokens, 3 * WIDTH, STEP, SIZE)
        d_context = _load(upstream + head * SIZE, start, tokens, WIDTH, STEP, SIZE)
        others = start + tl.arange(0, STEP)
        places, real = head * tokens + others, others < tokens
        log_total, dot = tl.load(log_totals + places, real, 0.0), tl.load(dots + places, real, 0.0)
        scores, d_weights = _dot(key, query.T), _dot(value, d_context.T)
        scores = _masked(scores, start, low, high, all_from, all_until)
        weights = tl.exp2(scores * factor - log_total[None, :])
        used = weights
        if keys is not None:
            mask = kept(own_keys, tl.load(keys + places, real), RATE)
            used = tl.where(mask, weights, 0.0)
            d_weights = tl.where(mask, d_weights * (1 / (1 - RATE)), 0.0)
        d_value = _dot(used, d_context, d_value)
        d_key = _dot(weights * (d_weights - dot[None, :]), query, d_key)
    d_key = _rotated_back(d_key * scale, rows, bounds, rotations)
    _store(d_qkv + WIDTH, first, tokens, d_key, 3 * WIDTH)
    _store(d_qkv + 2 * WIDTH, first, tokens, d_value * (1 / (1 - RATE)), 3 * WIDTH)


def _launch(kernel: Any, name: str, qkv: Tensor, *arguments: Any) -> None:
    tokens, _, heads, size = qkv.shape
    tiling = TILINGS[name] if size * qkv.itemsize <= 128 else _TILING_OF_WIDE_HEADS
    kernel[triton.cdiv(tokens, tiling.ROWS) * heads,](
        qkv, *arguments, heads, size, **tiling._asdict()
    )


class Attention(torch.autograd.Function):
    """From `[tokens, 3, heads, size]`, which it rotates in place. The size is a power of two."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        bounds: Tensor,
        rotations: Tensor | None,
        window: int,
        scale: float,
        dropout: float,
    ) -> Tensor:
        tokens, _, heads, size = qkv.shape
        if rotations is not None:
            padded = triton.next_power_of_2(2 * heads)
            _rotate[tokens,](qkv, bounds, rotations, heads, size, padded, num_warps=2)
        context, log_totals = (
            qkv.new_empty(tokens, heads, size),
            qkv.new_empty(heads, tokens, dtype=torch.float32),
        )
        keys = draw_keys(dropout, 2, heads, tokens, device=qkv.device)
        ctx.save_for_backward(rotations, qkv, context, log_totals, bounds, keys)
        ctx.settings = tokens, window, scale, dropout
        _launch(_forward, "forward", qkv, context, log_totals, bounds, keys, *ctx.settings)
        return context

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = _, qkv, _, log_totals, _, _ = ctx.saved_tensors
        d_qkv, dots = torch.empty_like(qkv), torch.empty_like(log_totals)
        arguments = d_qkv, upstream.contiguous(), dots, *saved, *ctx.settings
        _launch(_backward_of_queries, "queries", *arguments)
        _launch(_backward_of_keys, "keys", *arguments)
        return d_qkv, None, None, None, None, None

"""Dropout that is fast on CPUs, where torch draws a whole random number for every element."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 1 << 16


def keep_mask(shape: torch.Size, rate: float) -> Tensor:
    """A CPU mask of uint8 ones and zeros.

    torch's generator only seeds NumPy's, which is several times faster. Each of its 64-bit words
    decides four elements, so the rate is rounded to a multiple of 1/65536.
    """
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    draws = generator.random_raw(-(-shape.numel() // 4)).view(np.uint16)[: shape.numel()]
    return torch.from_numpy((draws >= _dropped(rate)).view(np.uint8)).view(shape)


def heads_mask(shape: torch.Size, rate: float, index: int, count: int) -> Tensor:
    """For `[sequences, heads, ...]`, where those heads are one of `count` parts."""
    mask = keep_mask(torch.Size((shape[0], count, *shape[1:])), rate)[:, index]
    return mask if count == 1 else mask.clone()  # A view would keep every part alive.


def keep_factor(rate: float) -> float:
    """What keeps the mean unchanged under such a mask."""
    return _LEVELS / (_LEVELS - _dropped(rate))


def _dropped(rate: float) -> int:
    return min(round(rate * _LEVELS), _LEVELS - 1)


class _Masked(torch.autograd.Function):
    """`x × mask × factor`, keeping one byte an element for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.factor = factor
        return mask.to(x.dtype).mul_(x).mul_(factor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        return mask.to(upstream.dtype).mul_(upstream).mul_(ctx.factor), None, None


def dropout(x: Tensor, rate: float) -> Tensor:
    return _Masked.apply(x, keep_mask(x.shape, rate), keep_factor(rate))

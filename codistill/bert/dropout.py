"""Dropout that is fast on CPUs, where torch draws a whole random number for every element."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 16


def keep_mask(shape: torch.Size, rate: float) -> tuple[Tensor, float]:
    """A CPU mask of uint8 ones and zeros, and the factor that keeps the mean unchanged.

    Each 64-bit word from torch's generator decides four elements, so the rate is rounded to a
    multiple of 1/65536.
    """
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = torch.empty(-(-shape.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
    draws = words.view(torch.int16)[: shape.numel()].view(shape)
    return draws.ge_(dropped - _LEVELS // 2).to(torch.uint8), _LEVELS / (_LEVELS - dropped)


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


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    if not training or rate == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, rate)
    return _Masked.apply(x, *keep_mask(x.shape, rate))

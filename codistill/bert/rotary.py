"""Rotary positions."""

from typing import Any

import torch
from torch import Tensor


def rotary_angles(positions: Tensor, max_length: int, head_size: int, theta: float) -> Tensor:
    """The cosine and sine of each token's angles: `[tokens, 2, head_size / 2]`."""
    device = positions.device
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, device=device) / head_size)
    angles = torch.arange(max_length, device=device)[:, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1).index_select(0, positions)


def rotate(qkv: Tensor, angles: Tensor) -> Tensor:
    """Rotate the queries and keys in `[tokens, 3, heads, size]`, and leave the values."""
    if not torch.compiler.is_compiling():
        return _Rotation.apply(qkv, angles)
    (x, y), (cos, sin) = qkv[:, :2].chunk(2, -1), angles[:, :, None, None].unbind(1)
    turned = torch.cat((x * cos - y * sin, y * cos + x * sin), -1)
    return torch.cat((turned.to(qkv.dtype), qkv[:, 2:]), 1)


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back, so only the angles are kept."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, angles: Tensor) -> Tensor:
        ctx.save_for_backward(angles)
        return _turn(qkv, angles, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _turn(upstream, ctx.saved_tensors[0], -1), None


def _turn(qkv: Tensor, angles: Tensor, direction: int) -> Tensor:
    cos, sin = angles.to(qkv.dtype)[:, :, None, None].unbind(1)
    turned = qkv.new_empty(qkv.shape)
    turned[:, 2] = qkv[:, 2]
    x, y = qkv[:, :2].chunk(2, -1)
    new_x, new_y = turned[:, :2].chunk(2, -1)
    torch.mul(x, cos, out=new_x).addcmul_(y, sin, value=-direction)
    torch.mul(y, cos, out=new_y).addcmul_(x, sin, value=direction)
    return turned

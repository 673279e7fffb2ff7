"""Dropout's masks, which are never stored: both passes work them out from a few random keys.

Each row and each column has an odd 32-bit key, and an element is kept by the high bits of their
product. That is one multiplication for an element, where Philox takes dozens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor


def draw_keys(rate: float, *shape: int, device: torch.device) -> Tensor | None:
    if not rate:
        return None
    return torch.randint(-(1 << 31), (1 << 31) - 1, shape, dtype=torch.int32, device=device)


@triton.jit
def kept(row_keys: tensor, column_keys: tensor, RATE: tl.constexpr) -> tensor:
    lowest: tl.constexpr = int(RATE * 4294967296.0) - 2147483648
    return (row_keys | 1)[:, None] * (column_keys | 1)[None, :] >= lowest

"""Matrix products in bf16 on a CPU, for operands whose count of rows changes at every step.

oneDNN makes a kernel for each new shape. With AMX, that can take several times as long as running
it. So the rows go in whole blocks, those left over are padded to one more, and the shapes repeat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_ROWS = 128


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, where no gradient is needed."""
    blocks = _blocks(left)
    sizes = [len(block) for block in blocks]
    result = left.new_empty(sum(sizes), right.shape[1])
    for block, out in zip(blocks, result.split(sizes), strict=True):
        if bias is None:
            torch.mm(block, right, out=out)
        else:
            torch.addmm(bias, block, right, out=out)
    return result.resize_(len(left), right.shape[1])


def weight_gradient(upstream: Tensor, x: Tensor) -> Tensor:
    """`upstream.T @ x`, where no gradient is needed."""
    (d_first, first), *rest = zip(_blocks(upstream), _blocks(x), strict=True)
    total = d_first.T @ first
    for d_block, block in rest:
        total.addmm_(d_block.T, block)
    return total


def _blocks(matrix: Tensor) -> list[Tensor]:
    whole, missing = len(matrix) - len(matrix) % BLOCK_ROWS, -len(matrix) % BLOCK_ROWS
    if not missing:
        return [matrix]
    last = F.pad(matrix[whole:], (0, 0, 0, missing))
    return [matrix[:whole], last] if whole else [last]

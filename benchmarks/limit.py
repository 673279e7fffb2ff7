"""A step's matrix products and nothing else: the time below which no step of ours can go."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np
import torch
from torch import Tensor

from codistill.data.rows import Rows
from codistill.models.config import BertConfig
from codistill.models.flops import linears
from codistill.ops.cpu.matmul import library_for


def products_alone(
    config: BertConfig, with_peer: bool, dtype: torch.dtype, device: torch.device
) -> Callable[[Rows], None]:
    """Each runs on the library that the trainer would choose, and in memory that is reused."""
    pools = [torch.empty(0) for _ in range(4)]

    def pooled(n: int, shape: tuple[int, ...]) -> Tensor:
        if len(pools[n]) < prod(shape):
            pools[n] = torch.randn(prod(shape) * 5 // 4, dtype=dtype, device=device)
        return pools[n][: prod(shape)].view(shape)

    def operands(*shapes: tuple[int, ...]) -> Iterator[Tensor]:
        return (pooled(n, shape) for n, shape in enumerate(shapes))

    def multiply(left: Tensor, right: Tensor) -> None:
        with library_for(left, right):
            torch.matmul(left, right, out=pooled(3, (*left.shape[:-1], right.shape[-1])))

    def step(batch: Rows) -> None:
        masked = (batch.labels >= 0).sum(1)
        counts = int(batch.lengths.sum()), int(masked.sum()), batch.size
        for rows, inputs, outputs in linears(config, *counts):
            x, weight, upstream = operands((rows, inputs), (outputs, inputs), (rows, outputs))
            for _ in range(1 + with_peer):
                multiply(x, weight.T)
            multiply(upstream, weight)
            multiply(upstream.T, x)
        for length, count in zip(*np.unique(batch.lengths, return_counts=True), strict=True):
            heads, size = count * config.num_attention_heads, config.head_size
            last = 1 + int(masked[batch.lengths == length].mean())
            for queries in [length] * (config.num_hidden_layers - 1) + [last]:
                shapes = (queries, size), (length, size), (queries, length)
                query, key, scores = operands(*((heads, *shape) for shape in shapes))
                for _ in range(2 + with_peer):
                    multiply(query, key.mT)
                    multiply(scores, key)
                for _ in range(2):
                    multiply(scores.mT, query)

    return step

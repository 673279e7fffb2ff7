"""A step's matrix products and nothing else: the time below which no step of ours can go."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np
import torch
from torch import Tensor

from codistill.data.rows import Rows
from codistill.models.config import BertConfig, ModernConfig
from codistill.utils.cpu_matmul import matmul, product


def linears(config: BertConfig, tokens: int, masked: int, rows: int) -> Iterator[tuple[int, ...]]:
    """`(rows, inputs, outputs)` of each. The last layer goes on with few of its rows."""
    width, inner = config.hidden_size, config.intermediate_size
    for layer in range(1, config.num_hidden_layers + 1):
        kept = masked + rows if layer == config.num_hidden_layers else tokens
        yield from ((tokens, width, 3 * width), (kept, width, width), (kept, inner, width))
        yield from [(kept, width, inner)] * (2 if isinstance(config, ModernConfig) else 1)
    yield from ((masked, width, width), (masked, width, config.vocab_size))
    if not isinstance(config, ModernConfig):
        yield from ((rows, width, width), (rows, width, 2))


def products_alone(
    config: BertConfig, with_peer: bool, dtype: torch.dtype, device: torch.device
) -> Callable[[Rows], None]:
    """Each runs on the library that the trainer would choose, on operands that are reused."""
    pools = [torch.empty(0) for _ in range(3)]

    def operands(*shapes: tuple[int, ...]) -> Iterator[Tensor]:
        for n, shape in enumerate(shapes):
            if len(pools[n]) < prod(shape):
                pools[n] = torch.randn(2 * prod(shape), dtype=dtype, device=device)
            yield pools[n][: prod(shape)].view(shape)

    def step(batch: Rows) -> None:
        counts = int(batch.lengths.sum()), int((batch.labels >= 0).sum()), batch.size
        for rows, inputs, outputs in linears(config, *counts):
            x, weight, upstream = operands((rows, inputs), (outputs, inputs), (rows, outputs))
            for _ in range(1 + with_peer):
                product(x, weight)
            matmul(upstream, weight)
            matmul(upstream.T, x)
        for length, count in zip(*np.unique(batch.lengths, return_counts=True), strict=True):
            heads = count * config.num_attention_heads
            part = heads, length, config.head_size
            query, key, scores = operands(part, part, (heads, length, length))
            for _ in range(config.num_hidden_layers):
                for _ in range(2 + with_peer):
                    matmul(query, key.mT)
                    matmul(scores, key)
                for _ in range(2):
                    matmul(scores.mT, query)

    return step

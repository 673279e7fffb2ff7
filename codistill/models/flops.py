"""The matrix products that a step cannot do without, from the shapes alone."""

from collections.abc import Iterator
from math import prod

from codistill.models.batch import Batch
from codistill.models.families import BertConfig, ModernConfig


def linears(config: BertConfig, tokens: int, masked: int, rows: int) -> Iterator[tuple[int, ...]]:
    """`(rows, inputs, outputs)` of each. The last layer needs only keys and values at all rows."""
    width, inner = config.hidden_size, config.intermediate_size
    for layer in range(1, config.num_hidden_layers + 1):
        kept = tokens
        if layer < config.num_hidden_layers or _reads_all_tokens(config):
            yield tokens, width, 3 * width
        else:
            kept = masked + rows
            yield from ((tokens, width, 2 * width), (kept, width, width))
        yield from ((kept, width, width), (kept, inner, width))
        yield from [(kept, width, inner)] * (2 if isinstance(config, ModernConfig) else 1)
    if not config.task:
        yield from ((masked, width, width), (masked, width, config.vocab_size))
    if getattr(config, "next_sentence_head", False):
        yield from ((rows, width, width), (rows, width, 2))


def training_flops(config: BertConfig, batch: Batch) -> float:
    """Of one forward and backward pass, with nothing computed twice."""
    tokens, depth = len(batch.input_ids), config.num_hidden_layers
    products = sum(map(prod, linears(config, tokens, len(batch.masked_lm_ids), batch.sequences)))
    last = 1.0 if _reads_all_tokens(config) else len(batch.outputs) / tokens
    queried = [1.0] * (depth - 1) + [last]
    windows = [config.window(layer) for layer in range(depth)]
    pairs = {w: sum(n * _pairs(length, w) for n, length in batch.runs) for w in set(windows)}
    attended = sum(share * pairs[window] for share, window in zip(queried, windows, strict=True))
    return 6 * (products + 2 * attended * config.hidden_size)


def _reads_all_tokens(config: BertConfig) -> bool:
    return bool(config.task and config.task.reads_all_tokens)


def _pairs(length: int, window: int | None) -> int:
    """Of a query and a key that it sees."""
    beyond = 0 if window is None else max(0, length - window - 1)
    return length**2 - beyond * (beyond + 1)

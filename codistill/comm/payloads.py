"""A chunk of logits as it crosses the link: whole, or as a few tokens for each row."""

from typing import Any

import torch
from torch import Tensor

from codistill.distributed.collectives import gather_rows
from codistill.losses import Logits, Sparse
from codistill.losses.logits import shard_of
from codistill.losses.sparse import sample, top_k

_MOST_TOKENS = {"topk": 64, "sampled": 128}
_FEWEST_TOKENS = 4
# By default a row is this many times smaller than its logits in half precision.
_SAVING = 128


class DensePayload:
    """With a sharded vocabulary, each rank trades its own columns."""

    def pack(self, logits: Tensor, rows: slice) -> Tensor:
        return logits

    def unpack(self, message: Tensor, rows: slice) -> Tensor | Sparse:
        return message


class CompactPayload(DensePayload):
    """Each row is its fp32 numbers, then its tokens. Ranks that share a vocabulary share rows."""

    def __init__(self, logits: Logits, tokens: int, temperature: float, classes: int) -> None:
        self.tokens, self.temperature, self.shard = tokens, temperature, shard_of(logits)
        self.token_type = _token_type(classes)

    def _pack(self, tokens: Tensor, numbers: Tensor, rows: slice) -> Tensor:
        parts = [_as(part, torch.uint8) for part in (numbers.float(), tokens.to(self.token_type))]
        return torch.cat(parts, 1).split(self._shares(rows))[self.shard.rank]

    def _unpack(self, message: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        if self.shard.group:
            message = gather_rows(message, self._shares(rows), self.shard.group)
        numbers, tokens = message.tensor_split([-self.tokens * self.token_type.itemsize], 1)
        return _as(tokens, self.token_type).long(), _as(numbers, torch.float32)

    def _shares(self, rows: slice) -> list[int]:
        ranks = self.shard.size
        return [len(range(rank, rows.stop - rows.start, ranks)) for rank in range(ranks)]


class TopKPayload(CompactPayload):
    def pack(self, logits: Tensor, rows: slice) -> Tensor:
        return self._pack(*top_k(logits, self.tokens, self.temperature, self.shard), rows)

    def unpack(self, message: Tensor, rows: slice) -> Sparse:
        return Sparse.of_top(*self._unpack(message, rows))


class SampledPayload(CompactPayload):
    def __init__(self, logits: Logits, *arguments: Any) -> None:
        super().__init__(logits, *arguments)
        rows = self.shard.rows[self.shard.rank] if self.shard.group else logits.shape[0]
        self.offsets = self.shard.all_rows(torch.rand(rows, device=logits.device))

    def pack(self, logits: Tensor, rows: slice) -> Tensor:
        drawn = sample(logits, self.tokens, self.temperature, self.shard, self.offsets[rows])
        return self._pack(*drawn, rows)

    def unpack(self, message: Tensor, rows: slice) -> Sparse:
        return Sparse.of_draws(*self._unpack(message, rows))


_COMPACT = {"topk": TopKPayload, "sampled": SampledPayload}


def build_payload(logits: Logits, name: str, size: int | None, temperature: float) -> DensePayload:
    """A head with so few classes that nothing would be saved goes whole."""
    classes = shard_of(logits).classes or logits.shape[1]
    if name in _COMPACT:
        tokens = size or default_tokens(name, classes)
        if row_bytes(name, tokens, classes) < 4 * classes:
            return _COMPACT[name](logits, tokens, temperature, classes)
    return DensePayload()


def default_tokens(payload: str, classes: int) -> int:
    fixed = row_bytes(payload, 0, classes)
    fitting = (2 * classes // _SAVING - fixed) // (row_bytes(payload, 1, classes) - fixed)
    return max(_FEWEST_TOKENS, min(_MOST_TOKENS[payload], fitting))


def row_bytes(payload: str, tokens: int, classes: int) -> int:
    return 4 + tokens * (_token_type(classes).itemsize + 4 * (payload == "topk"))


def _token_type(classes: int) -> torch.dtype:
    return torch.uint16 if classes <= 1 << 16 else torch.int32


def _as(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes in each row, read as another type."""
    columns = matrix.shape[1] * matrix.itemsize // dtype.itemsize
    flat = matrix.new_empty(matrix.numel())
    flat.view_as(matrix).copy_(matrix)
    return flat.view(dtype).view(len(matrix), columns)

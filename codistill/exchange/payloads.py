"""A chunk of logits as it crosses the link: whole, or as a few tokens for each row."""

import torch
from torch import Tensor

from codistill.collectives import gather_rows
from codistill.exchange.settings import Settings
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

    def __init__(self, logits: Logits, settings: Settings, classes: int) -> None:
        self.settings, self.shard = settings, shard_of(logits)
        self.tokens = tokens_for(settings, classes)
        self.token_type = _token_type(classes)
        self.numbers = self.tokens + 1 if settings.payload == "topk" else 1
        if settings.payload == "sampled":
            rows = self.shard.rows[self.shard.rank] if self.shard.group else logits.shape[0]
            self.offsets = self.shard.all_rows(torch.rand(rows, device=logits.device))

    def pack(self, logits: Tensor, rows: slice) -> Tensor:
        arguments = logits, self.tokens, self.settings.temperature, self.shard
        if self.settings.payload == "topk":
            tokens, numbers = top_k(*arguments)
        else:
            tokens, numbers = sample(*arguments, self.offsets[rows])
        parts = [_as(part, torch.uint8) for part in (numbers.float(), tokens.to(self.token_type))]
        return torch.cat(parts, 1).split(self._shares(rows))[self.shard.rank]

    def unpack(self, message: Tensor, rows: slice) -> Sparse:
        if self.shard.group:
            message = gather_rows(message, self._shares(rows), self.shard.group)
        numbers = _as(message[:, : 4 * self.numbers], torch.float32)
        tokens = _as(message[:, 4 * self.numbers :], self.token_type).long()
        make = Sparse.of_top if self.settings.payload == "topk" else Sparse.of_draws
        return make(tokens, numbers)

    def _shares(self, rows: slice) -> list[int]:
        ranks = self.shard.size
        return [len(range(rank, rows.stop - rows.start, ranks)) for rank in range(ranks)]


def payload_for(logits: Logits, settings: Settings) -> DensePayload:
    """A head with so few classes that nothing would be saved goes whole."""
    classes = shard_of(logits).classes or logits.shape[1]
    if settings.payload != "dense":
        tokens = tokens_for(settings, classes)
        if row_bytes(settings.payload, tokens, classes) < 4 * classes:
            return CompactPayload(logits, settings, classes)
    return DensePayload()


def tokens_for(settings: Settings, classes: int) -> int:
    return settings.payload_size or default_tokens(settings.payload, classes)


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

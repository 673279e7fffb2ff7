"""Logits that are never whole: computed a few rows at a time, and perhaps shared among ranks."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from codistill.distributed.collectives import gather_rows, stack_from_ranks
from codistill.ops import ops_for
from codistill.ops.reference import Scores

# Elements in one chunk of logits: enough rows for an efficient matrix multiplication.
CPU_CHUNK = 1 << 22
ACCELERATOR_CHUNK = 1 << 26
# Ranks must cut their rows alike, so sharded logits are cut as if each had this many columns.
NOMINAL_SHARD = 1 << 15
# Half-precision kernels are fastest when the class count is a multiple of this.
ALIGNMENT = 64


@dataclass(frozen=True)
class VocabShard:
    """Which columns of the logits this rank holds. Without a group, it holds them all."""

    group: ProcessGroup | None = None
    first: int = 0
    classes: int = 0
    """The columns of all the ranks together, where that is known."""
    rows: tuple[int, ...] = ()
    """How many of the rows each rank brought, if they were gathered."""

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def stack(self, values: Tensor) -> Tensor:
        """`values` from each shard, along a new first dimension. This is one collective."""
        return stack_from_ranks(values, self.group) if self.group else values[None]

    def all_rows(self, own: Tensor) -> Tensor:
        """From something about this rank's own rows, such as labels, to all the rows."""
        return gather_rows(own, self.rows, self.group) if self.group else own

    def own_rows(self, everyones: Tensor) -> Tensor:
        return everyones.split(list(self.rows))[self.rank] if self.group else everyones


class LazyLogits:
    """Stands for `hidden @ weight.T + bias`, at the autocast precision where it was made."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        shard: VocabShard | None = None,
    ) -> None:
        self.hidden = hidden  # [rows, width]
        self.weight = weight  # [classes, width]
        self.bias, self.shard = bias, shard or VocabShard()
        self.shape = torch.Size((len(hidden), len(weight)))
        self.device, self.ops = hidden.device, ops_for(hidden)
        self.fewest_chunks = 1
        self._kept: dict[int, Tensor] = {}

        kind = self.device.type
        lowered = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self.dtype = torch.get_autocast_dtype(kind) if lowered else weight.dtype
        # Only the lowered copy is padded, so parameters and exports keep their true shape.
        self._padding = -len(weight) % ALIGNMENT if lowered else 0
        self.cast_hidden = hidden.detach().to(self.dtype)

    @property
    def peeked(self) -> bool:
        return bool(self._kept)

    @property
    def finite(self) -> bool:
        return self.dtype != torch.float16  # There, a bias at the floor becomes -inf.

    @cached_property
    def cast_weight(self) -> Tensor:
        return _cast(self.weight, self.dtype, self._padding)

    @cached_property
    def _cast_bias(self) -> Tensor | None:
        return None if self.bias is None else _cast(self.bias, self.dtype, self._padding)

    def padded(self, rows: slice) -> Tensor:
        """These rows, detached, followed by any padding columns, which are zero."""
        if rows.start in self._kept:
            return self._kept.pop(rows.start)
        return self.ops.matmul(self.cast_hidden[rows], self.cast_weight.T, self._cast_bias)

    def scores(self, rows: slice) -> Scores:
        """As `padded`, but without the bias if the loss's kernel would rather add that itself."""
        if self.peeked or not self.ops.adds_bias:
            return Scores(self.padded(rows))
        return Scores(self.ops.matmul(self.cast_hidden[rows], self.cast_weight.T), self.bias)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.padded(rows)[:, : self.shape[1]]

    def peek(self, chunk: slice) -> Tensor:
        """One of `row_chunks`, kept for the next reader, which is then free to overwrite it."""
        self._kept[chunk.start] = self.padded(chunk)
        return self._kept[chunk.start][:, : self.shape[1]]


Logits = Tensor | LazyLogits


def _cast(tensor: Tensor, dtype: torch.dtype, padding: int) -> Tensor:
    if not padding:
        return tensor.detach().to(dtype)
    padded = tensor.new_empty((len(tensor) + padding, *tensor.shape[1:]), dtype=dtype)
    padded[:-padding].copy_(tensor.detach())
    padded[-padding:].zero_()
    return padded


def dense(logits: Logits) -> Tensor:
    """The values of either kind of logits, detached."""
    return logits[:] if isinstance(logits, LazyLogits) else logits.detach()


def shard_of(logits: Logits) -> VocabShard:
    return logits.shard if isinstance(logits, LazyLogits) else VocabShard()


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def row_chunks(logits: Logits, cpu_budget: int | None = None, factor: int = 1) -> list[slice]:
    """Cut the rows into equal chunks of bounded size. No rows give one empty chunk.

    A reader that makes no copies of a chunk can afford one that is `factor` times as large.
    """
    rows = logits.shape[0]
    classes = NOMINAL_SHARD if shard_of(logits).group else logits.shape[1]
    budget = (cpu_budget or CPU_CHUNK) if logits.device.type == "cpu" else ACCELERATOR_CHUNK
    if logits.device.type == "cpu" and not cpu_budget:
        # Each chunk reads the whole decoder, so a larger vocabulary must not mean fewer rows.
        classes = min(classes, NOMINAL_SHARD)
    count = max(-(-rows * classes // (budget * factor)), getattr(logits, "fewest_chunks", 1))
    count = max(1, min(rows, count))
    return [slice(rows * n // count, rows * (n + 1) // count) for n in range(count)]

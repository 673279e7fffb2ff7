"""All of a head's losses in one chunked pass, which also yields their gradients."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from codistill.losses.divergence import Chunk, Divergence
from codistill.losses.logits import (
    LazyLogits,
    Logits,
    accumulation_dtype,
    floored,
    row_chunks,
    shard_of,
)
from codistill.losses.sparse import Sparse
from codistill.utils.cpu_matmul import library_for, matmul


class Target(Protocol):
    """Logits or a sparse distribution. The loss asks for each of `row_chunks` once, in order."""

    def __getitem__(self, rows: slice, /) -> Tensor | Sparse: ...


class Term(NamedTuple):
    """One loss: a divergence from the mean of the targets' probabilities, or zero without any."""

    targets: Sequence[Target]
    divergence: Divergence

    @classmethod
    def of_labels(cls, labels: Tensor, weight: float = 1.0) -> Self:
        """The cross-entropy, which is the KL from a target that is certain."""
        return cls([Sparse.of_labels(labels)], Divergence(weight))


class HeadLoss(NamedTuple):
    total: Tensor
    """`scale ×` the weighted sum of the terms. Only this has a gradient."""
    sums: Tensor
    """Each term before its weight, summed over rows."""


def head_loss(logits: Logits, terms: Sequence[Term], scale: Tensor | float) -> HeadLoss:
    """The loss of one head, whose `logits` are `[rows, classes]`.

    The gradient is computed here, while each chunk is at hand. So any loss scale belongs in
    `scale`: applied to the result, it would come too late to save fp16 from underflow.

    With a sharded projection every rank gets the whole loss, by one collective for each chunk,
    and its own columns' part of the hidden states' gradient.
    """
    sink = _LazySink(logits) if isinstance(logits, LazyLogits) else _TensorSink(logits)
    shard, chunks = shard_of(logits), []
    with torch.no_grad(), without_autocast(logits.device):
        for rows in row_chunks(logits):
            read = [([_read(t, rows) for t in targets], how) for targets, how in terms]
            own, out = sink.read(rows)
            chunk = Chunk(own, read, shard)
            del read, own
            sums, gradient = chunk.finish(shard.stack(chunk.summary), scale, out)
            sink.write(rows, gradient)
            chunks.append(sums)
            del chunk, gradient, out
        sums = torch.stack(chunks).sum(0)
        total = sum(value * term.divergence.weight for value, term in zip(sums, terms, strict=True))
    return HeadLoss(_Attach.apply(total * scale, sink.gradients, *sink.inputs), sums)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def _read(target: Target, rows: slice) -> Tensor | Sparse:
    values = target[rows]
    if isinstance(values, Sparse) or (isinstance(target, LazyLogits) and _finite(target)):
        return values
    return floored(values)


def _finite(logits: LazyLogits) -> bool:
    return logits.dtype != torch.float16  # There, a bias at the floor becomes -inf.


class _TensorSink:
    """Collects the gradient of logits that exist as a tensor."""

    def __init__(self, logits: Tensor) -> None:
        self.inputs = [logits]
        self.gradients = [torch.empty_like(logits, dtype=accumulation_dtype(logits))]

    def read(self, rows: slice) -> tuple[Tensor, Tensor]:
        """These rows' logits, and the place for their gradient."""
        return floored(self.inputs[0][rows]), self.gradients[0][rows]

    def write(self, rows: slice, gradient: Tensor) -> None:
        pass


class _LazySink:
    """Carries each chunk's gradient back through the projection, then forgets the chunk."""

    def __init__(self, logits: LazyLogits) -> None:
        self.logits = logits
        self.inputs = [t for t in (logits.hidden, logits.weight, logits.bias) if t is not None]
        self.gradients = [torch.empty_like(tensor) for tensor in self.inputs]

    def read(self, rows: slice) -> tuple[Tensor, Tensor]:
        # The chunk's memory is reused for its gradient; the padding columns stay zero.
        self.chunk = self.logits.padded(rows)
        real = self.chunk[:, : self.logits.shape[1]]
        return real if _finite(self.logits) else floored(real), real

    def write(self, rows: slice, gradient: Tensor) -> None:
        classes = self.logits.shape[1]
        hidden = self.logits.cast_hidden[rows]
        d_hidden, d_weight, *d_bias = self.gradients
        first = rows.start == 0
        d_hidden[rows] = matmul(self.chunk, self.logits.cast_weight)
        if d_weight.dtype == hidden.dtype:
            with library_for(self.chunk.T, hidden):
                d_weight.addmm_(self.chunk[:, :classes].T, hidden, beta=0 if first else 1)
        else:
            (d_weight.copy_ if first else d_weight.add_)((self.chunk.T @ hidden)[:classes])
        for total in d_bias:
            (total.copy_ if first else total.add_)(gradient.sum(0))
        del self.chunk


class _Attach(torch.autograd.Function):
    """Joins a value to the graph, given its gradients in `inputs`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if upstream.is_cpu and upstream == 1:  # This saves a pass over the decoder's gradient.
            return None, None, *ctx.saved_tensors
        return None, None, *(gradient * upstream for gradient in ctx.saved_tensors)

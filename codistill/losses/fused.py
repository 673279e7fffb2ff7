"""All of a head's losses in one chunked pass, which also yields their gradients."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from codistill.losses import shortcuts
from codistill.losses.divergence import Chunk
from codistill.losses.logits import (
    LazyLogits,
    Logits,
    accumulation_dtype,
    floored,
    row_chunks,
    shard_of,
)
from codistill.losses.terms import Term
from codistill.ops.cpu.matmul import library_for, matmul, weight_gradient


class HeadLoss(NamedTuple):
    total: Tensor
    """`scale ×` the weighted sum of the terms. Only this has a gradient."""
    sums: Tensor
    """Each term before its weight, summed over rows."""


def head_loss(
    logits: Logits, terms: Sequence[Term], scale: Tensor | float, final: bool = False
) -> HeadLoss:
    """The loss of one head, whose `logits` are `[rows, classes]`.

    The gradient is computed here, while each chunk is at hand. So any loss scale belongs in
    `scale`: applied to the result, it would come too late to save fp16 from underflow. `final`
    promises that the result is only added to other losses, which saves a pass over the gradients.

    With a sharded projection every rank gets the whole loss, by one collective for each chunk,
    and its own columns' part of the hidden states' gradient.
    """
    sink = _LazySink(logits) if isinstance(logits, LazyLogits) else _TensorSink(logits)
    fused, chunks = shortcuts.suits_kernel(logits, terms), []
    chunk_loss = shortcuts.by_kernel if fused else partial(_chunk_loss, sink=sink)
    with torch.no_grad(), without_autocast(logits.device):
        for rows in row_chunks(logits, factor=shortcuts.KERNEL_CHUNKS if fused else 1):
            sums, *gradients = chunk_loss(logits, rows, terms, scale)
            sink.write(rows, *gradients)
            chunks.append(sums)
            del gradients
        sums = reduce(torch.add, chunks)
        weighted = (value * term.divergence.weight for value, term in zip(sums, terms, strict=True))
        total = reduce(torch.add, weighted)
    return HeadLoss(_Attach.apply(total, scale, final, sink.gradients, *sink.inputs), sums)


def _chunk_loss(
    logits: Logits,
    rows: slice,
    terms: Sequence[Term],
    scale: Tensor | float,
    sink: "_LazySink | _TensorSink",
) -> tuple[Tensor, Tensor]:
    """Each term's sum over these rows, and the gradient in the form that the sink takes."""
    shard, labels, classes = shard_of(logits), terms[0].labels, logits.shape[1]
    if len(terms) == 1 and labels is not None and not shard.group:
        own, out = sink.read(rows)
        scale = scale * terms[0].divergence.weight
        return shortcuts.cross_entropy(own, labels[rows], scale, out[:, :classes]), out
    read = [term.read(rows) for term in terms]
    own, out = sink.read(rows)
    chunk = Chunk(own, read, shard)
    del read, own
    return chunk.finish(shard.stack(chunk.summary), scale, out[:, :classes]), out


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


class _TensorSink:
    """Collects the gradient of logits that exist as a tensor."""

    def __init__(self, logits: Tensor) -> None:
        self.inputs = [logits]
        self.gradients = [torch.empty_like(logits, dtype=accumulation_dtype(logits))]

    def read(self, rows: slice) -> tuple[Tensor, Tensor]:
        """These rows' logits, and the place for their gradient."""
        return floored(self.inputs[0][rows]), self.gradients[0][rows]

    def write(self, rows: slice, *gradients: Tensor) -> None:
        pass


class _LazySink:
    """Carries each chunk's gradient back through the projection, then forgets the chunk."""

    def __init__(self, logits: LazyLogits) -> None:
        self.logits = logits
        self.inputs = [t for t in (logits.hidden, logits.weight, logits.bias) if t is not None]
        self.gradients = [torch.empty_like(tensor) for tensor in self.inputs]

    def read(self, rows: slice) -> tuple[Tensor, Tensor]:
        # The chunk's memory is reused for its gradient; the padding columns stay zero.
        chunk = self.logits.padded(rows)
        real = chunk[:, : self.logits.shape[1]]
        return real if self.logits.finite else floored(real), chunk

    def write(self, rows: slice, gradient: Tensor, summed: Tensor | None = None) -> None:
        """`summed` is the gradient's sum over the rows, if that is at hand."""
        classes = self.logits.shape[1]
        hidden, weight = self.logits.cast_hidden[rows], self.logits.cast_weight
        d_hidden, d_weight, *d_bias = self.gradients
        first = rows.start == 0
        d_hidden[rows] = matmul(gradient, weight)
        if d_weight.dtype == hidden.dtype:
            with library_for(gradient, weight):
                d_weight.addmm_(gradient[:, :classes].T, hidden, beta=0 if first else 1)
        else:
            part = weight_gradient(gradient, hidden)
            (d_weight.copy_ if first else d_weight.add_)(part[:classes])
        for total in d_bias:
            if summed is None:
                summed = gradient[:, :classes].sum(0, dtype=total.dtype)
            (total.copy_ if first else total.add_)(summed)


class _Attach(torch.autograd.Function):
    """Joins `value × scale` to the graph, given its gradients in `inputs`."""

    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        scale: Tensor | float,
        final: bool,
        gradients: list[Tensor],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(*gradients)
        ctx.final = final
        return value * scale

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        if not (ctx.final or (upstream.is_cpu and upstream == 1)):
            gradients = [gradient * upstream for gradient in gradients]
        return None, None, None, None, *gradients

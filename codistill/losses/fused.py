"""All of a head's losses in one chunked pass, which also yields their gradients."""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from codistill.losses.divergence import Chunk
from codistill.losses.logits import (
    LazyLogits,
    Logits,
    accumulation_dtype,
    row_chunks,
    shard_of,
)
from codistill.losses.terms import Term
from codistill.ops import ops_for
from codistill.ops.reference import Objective, Scores, floored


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
    fused, chunks = _suits_kernel(logits, terms), []
    if not isinstance(scale, Tensor):
        scale = torch.full(
            (), scale, device=logits.device, dtype=accumulation_dtype(sink.inputs[0])
        )
    with torch.no_grad(), without_autocast(logits.device):
        for rows in row_chunks(logits, factor=sink.chunks_at_once if fused else 1):
            chunks.append((_by_kernel if fused else _by_chunk)(logits, rows, terms, scale, sink))
        sums = reduce(torch.add, chunks)
        weighted = (value * term.divergence.weight for value, term in zip(sums, terms, strict=True))
        total = reduce(torch.add, weighted)
    return HeadLoss(_Attach.apply(total, scale, final, sink.gradients, *sink.inputs), sums)


def _suits_kernel(logits: Logits, terms: Sequence[Term]) -> bool:
    """It takes labels over a whole vocabulary, and perhaps one other model's logits."""
    task, *others = terms
    targets = [target for term in others for target in term.targets]
    return (
        task.labels is not None
        and not shard_of(logits).group
        and len(others) == len(targets) <= 1
        and all(getattr(target, "shape", None) == logits.shape for target in targets)
    )


def _by_kernel(
    logits: Logits, rows: slice, terms: Sequence[Term], scale: Tensor, sink: "_Sink"
) -> Tensor:
    """Each term's sum over these rows. Their gradient goes to the sink."""
    (task, *others), target = terms, None
    how = Objective(scale, task.divergence.weight)
    for (model,), divergence in others:
        how = Objective(scale, how.weight, *dataclasses.astuple(divergence))
        if isinstance(model, LazyLogits):
            target = model.scores(rows)
        else:
            target = Scores(cast(Tensor, model[rows]))
    own = sink.scores(rows)
    assert task.labels is not None
    losses, summed = ops_for(own.logits).head_loss(
        own, target, logits.shape[1], task.labels[rows], how
    )
    del target
    sink.write(rows, own.logits, summed)
    return losses.sum(0)[: len(terms)]


def _by_chunk(
    logits: Logits, rows: slice, terms: Sequence[Term], scale: Tensor, sink: "_Sink"
) -> Tensor:
    """The same, for any terms and for a sharded vocabulary."""
    shard, labels = shard_of(logits), terms[0].labels
    read = [term.read(rows) for term in terms]
    own, out = sink.read(rows)
    chunk = Chunk(own, read, shard)
    del read, own
    counted = None if labels is None else labels[rows] >= 0
    sums = chunk.finish(shard.stack(chunk.summary), scale, out[:, : logits.shape[1]], counted)
    del chunk
    sink.write(rows, out)
    return sums


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


class _TensorSink:
    """Collects the gradient of logits that exist as a tensor."""

    chunks_at_once = 1

    def __init__(self, logits: Tensor) -> None:
        self.inputs = [logits]
        self.gradients = [torch.empty_like(logits, dtype=accumulation_dtype(logits))]

    def read(self, rows: slice) -> tuple[Tensor, Tensor]:
        """These rows' logits, and the place for their gradient."""
        return floored(self.inputs[0][rows]), self.gradients[0][rows]

    def scores(self, rows: slice) -> Scores:
        """These rows' logits, in the place for their gradient."""
        return Scores(self.gradients[0][rows].copy_(self.inputs[0][rows]))

    def write(self, rows: slice, gradient: Tensor, summed: Tensor | None = None) -> None:
        pass


class _LazySink:
    """Carries each chunk's gradient back through the projection, then forgets the chunk."""

    def __init__(self, logits: LazyLogits) -> None:
        self.logits, self.scores = logits, logits.scores
        # Logits that are being sent to peers have been cut into chunks already.
        self.chunks_at_once = 1 if logits.peeked else logits.ops.loss_chunks
        self.inputs = [t for t in (logits.hidden, logits.weight, logits.bias) if t is not None]
        self.gradients = [torch.empty_like(tensor) for tensor in self.inputs]

    def read(self, rows: slice) -> tuple[Tensor, Tensor]:
        # The chunk's memory is reused for its gradient; the padding columns stay zero.
        chunk = self.logits.padded(rows)
        real = chunk[:, : self.logits.shape[1]]
        return real if self.logits.finite else floored(real), chunk

    def write(self, rows: slice, gradient: Tensor, summed: Tensor | None = None) -> None:
        """`summed` is the gradient's sum over the rows, if that is at hand."""
        logits, (d_hidden, d_weight, *d_bias) = self.logits, self.gradients
        d_hidden[rows] = logits.ops.matmul(gradient, logits.cast_weight)
        add = rows.start > 0
        logits.ops.weight_gradient(d_weight, gradient, logits.cast_hidden[rows], add)
        for total in d_bias:
            if summed is None:
                summed = gradient.sum(0, dtype=total.dtype)[: len(total)]
            (total.add_ if add else total.copy_)(summed)


_Sink = _LazySink | _TensorSink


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

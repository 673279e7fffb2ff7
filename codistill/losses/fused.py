"""Cross-entropy and distillation in one chunked pass, which also yields their gradients."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from codistill.errors import InputError
from codistill.losses.divergence import Divergence, accumulation_dtype, losses_and_gradient
from codistill.losses.logits import Logits, Projection, row_chunks

# Stands in for -inf: its probability is still exactly zero, but 0 × it is not NaN.
_FLOOR = -1e30


class HeadLoss(NamedTuple):
    total: Tensor
    """`scale × (task + weight × distillation)`: the only one with a gradient."""
    task: Tensor
    """Cross-entropy with the labels, summed over rows."""
    distillation: Tensor
    """T² × KL, summed over rows."""


def head_loss(
    logits: Logits,
    labels: Tensor | None,
    peers: Sequence[Logits],
    divergence: Divergence,
    scale: Tensor | float,
) -> HeadLoss:
    """The loss of one head, whose `logits` are `[rows, classes]`.

    The gradient is computed here, while each chunk is at hand. So any loss scale belongs in
    `scale`: applied to the result, it would come too late to save fp16 from underflow.
    """
    kind = logits.device.type
    exact = torch.autocast(kind, enabled=False) if kind != "meta" else nullcontext()
    sink = _ProjectionSink(logits) if isinstance(logits, Projection) else _TensorSink(logits)
    sums = []
    with torch.no_grad(), exact:
        for rows in row_chunks(logits):
            task, distillation, gradient = losses_and_gradient(
                sink.read(rows),
                None if labels is None else labels[rows],
                [_finite(peer[rows]) if isinstance(peer, Tensor) else peer[rows] for peer in peers],
                divergence,
            )
            sink.write(rows, gradient, scale)
            sums.append(torch.stack((task, distillation)))
        task, distillation = torch.stack(sums).sum(0)
        total = (task + divergence.weight * distillation) * scale
    return HeadLoss(_Attach.apply(total, sink.gradients, *sink.inputs), task, distillation)


def kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
) -> Tensor:
    """The mean over rows of T² × KL(teacher ‖ student), or of KL(student ‖ teacher) if `reverse`.

    The last dimension holds the classes, and columns at -inf in both take no part. The result
    is accumulated in at least fp32, is zero when there are no rows, and sends no gradient to
    the teacher.
    """
    divergence = Divergence(temperature=temperature, reverse=reverse)
    return mean_divergence(student_logits, [teacher_logits], divergence)


def mean_divergence(logits: Tensor, peers: Sequence[Tensor], divergence: Divergence) -> Tensor:
    """The weighted divergence from the peers' mean, averaged over all but the last dimension."""
    for peer in peers:
        if peer.shape != logits.shape:
            raise InputError(
                f"the student's logits are {list(logits.shape)} "
                f"but the teacher's are {list(peer.shape)}"
            )
    own, *others = (tensor.reshape(-1, logits.shape[-1]) for tensor in (logits, *peers))
    return head_loss(own, None, others, divergence, 1 / max(1, len(own))).total


def _finite(logits: Tensor) -> Tensor:
    return logits.to(accumulation_dtype(logits)).clamp(min=_FLOOR)


class _TensorSink:
    """Collects the gradient of logits that exist as a tensor."""

    def __init__(self, logits: Tensor) -> None:
        self.inputs = [logits]
        self.gradients = [torch.empty_like(logits, dtype=accumulation_dtype(logits))]

    def read(self, rows: slice) -> Tensor:
        return _finite(self.inputs[0][rows])

    def write(self, rows: slice, gradient: Tensor, scale: Tensor | float) -> None:
        torch.mul(gradient, scale, out=self.gradients[0][rows])


class _ProjectionSink:
    """Carries each chunk's gradient back through the projection, then forgets the chunk."""

    def __init__(self, logits: Projection) -> None:
        self.logits = logits
        self.inputs = [t for t in (logits.hidden, logits.weight, logits.bias) if t is not None]
        self.gradients = [torch.empty_like(tensor) for tensor in self.inputs]

    def read(self, rows: slice) -> Tensor:
        self.chunk = self.logits.padded(rows)
        return self.chunk[:, : self.logits.shape[1]]

    def write(self, rows: slice, gradient: Tensor, scale: Tensor | float) -> None:
        classes = self.logits.shape[1]
        hidden = self.logits.cast_hidden[rows]
        d_hidden, d_weight, *d_bias = self.gradients
        first = rows.start == 0
        # The chunk's memory is reused for its gradient; the padding columns stay zero.
        d_logits = torch.mul(gradient, scale, out=self.chunk[:, :classes])
        d_hidden[rows] = self.chunk @ self.logits.cast_weight
        if d_weight.dtype == hidden.dtype:
            d_weight.addmm_(d_logits.T, hidden, beta=0 if first else 1)
        else:
            (d_weight.copy_ if first else d_weight.add_)((self.chunk.T @ hidden)[:classes])
        for total in d_bias:
            (total.copy_ if first else total.add_)(gradient.sum(0) * scale)


class _Attach(torch.autograd.Function):
    """Joins a value to the graph, given its gradients in `inputs`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * upstream for gradient in ctx.saved_tensors)

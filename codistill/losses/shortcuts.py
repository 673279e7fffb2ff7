"""Faster ways through a chunk, for the commonest losses over a whole vocabulary.

`divergence.Chunk` does every case, and gives the same results.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.losses.logits import LazyLogits, Logits, accumulation_dtype
from codistill.losses.terms import Term
from codistill.ops.cpu import kernels

KERNEL_CHUNKS = 4
"""The kernel works in place, so it takes this many chunks at once, for a faster product."""


def cross_entropy(logits: Tensor, labels: Tensor, scale: Tensor | float, out: Tensor) -> Tensor:
    """The sum over rows, as a vector of one. Its gradient × `scale` is written to `out`."""
    log = torch.log_softmax(logits, 1, dtype=accumulation_dtype(logits))
    loss = F.nll_loss(log, labels, reduction="sum")
    torch.mul(log.exp_().scatter_(1, labels[:, None], -1, reduce="add"), scale, out=out)
    return loss[None]


def suits_kernel(logits: Logits, terms: Sequence[Term]) -> bool:
    """The CPU's kernel takes labels, and perhaps one model's logits at a temperature of 1."""
    task, *others = terms
    targets = [target for term in others for target in term.targets]
    return (
        isinstance(logits, LazyLogits)
        and task.labels is not None
        and not logits.shard.group
        and not logits.peeked
        and kernels.suit(logits.cast_hidden)
        and len(others) == len(targets) <= 1
        and all(isinstance(each, LazyLogits) and each.shape == logits.shape for each in targets)
        and all(term.divergence.temperature == 1 for term in others)
    )


def by_kernel(
    logits: Logits, rows: slice, terms: Sequence[Term], scale: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each term's sum over these rows, and the gradients × `scale` of the padded rows and bias."""
    task, distillation = terms[0], terms[-1]
    assert task.labels is not None
    labels, classes = task.labels[rows].long().contiguous(), logits.shape[1]
    assert ((labels >= 0) & (labels < classes)).all()  # The kernel writes at them.
    how, scale = distillation.divergence, float(scale)
    targets = [t for term in terms[1:] for t in term.targets if isinstance(t, LazyLogits)]
    halved = all(each.dtype == torch.bfloat16 for each in (logits, *targets))
    dtype = torch.bfloat16 if halved else torch.float32
    own = _unbiased(logits, rows, dtype)
    target = _unbiased(targets[0], rows, dtype) if targets else (None, 0, None)
    losses = own[0].new_empty((len(labels), 2), dtype=torch.float32)
    d_bias = losses.new_zeros(torch.get_num_threads(), classes)
    kernels.run(
        "head_loss",
        *(len(labels), classes, losses, d_bias),
        *(*own, labels, scale * task.divergence.weight),
        *(*target, scale * how.weight, how.reverse, how.drop_broken_targets),
        dtype=dtype,
    )
    return losses.sum(0)[: len(terms)], own[0].to(logits.dtype), d_bias.sum(0)


def _unbiased(logits: object, rows: slice, dtype: torch.dtype) -> tuple[Tensor, int, Tensor | None]:
    assert isinstance(logits, LazyLogits)
    values, bias = logits.unbiased(rows), logits.bias
    return values.to(dtype), values.shape[1], None if bias is None else bias.float().contiguous()

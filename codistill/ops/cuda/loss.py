"""A head's cross-entropy, its divergence from one model's logits, and their gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from codistill.ops.reference import Objective

_BLOCK, _WARPS = tl.constexpr(4096), 8


@triton.jit
def _load(row: tensor, columns: tensor, CLASSES: tl.constexpr, WIDTH: tl.constexpr) -> tensor:
    values = tl.load(row + columns, columns < WIDTH).to(tl.float32)
    # Unlike `maximum`, this keeps a NaN.
    return tl.where((values < -1e30) | (columns >= CLASSES), -1e30, values)


@triton.jit
def _log_total(
    row: tensor, other: tensor, cooling: tensor, CLASSES: tl.constexpr, WIDTH: tl.constexpr
) -> tensor:
    """Of the softened row. Also its mean lead over the `other`, under its own softmax."""
    top, total, lead = -1e30, 0.0, 0.0
    for start in range(0, CLASSES, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        values = _load(row, columns, CLASSES, WIDTH) * cooling
        new_top = tl.maximum(top, tl.max(values))
        weights, shrink = tl.exp(values - new_top), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights)
        if other is not None:
            leads = values - _load(other, columns, CLASSES, WIDTH) * cooling
            lead = lead * shrink + tl.sum(weights * leads)
    return top + tl.log(total), lead / total


@triton.jit(
    do_not_specialize=["distils", "reverse", "may_break"],
    do_not_specialize_on_alignment=["labels", "scale"],
)
def _head_loss(
    logits: tensor, targets: tensor, stride: tensor, target_stride: tensor,
    labels: tensor, losses: tensor, scale: tensor,
    weight: tensor, kl_weight: tensor, temperature: tensor,
    distils: tensor, reverse: tensor, may_break: tensor, CLASSES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Its switches are not constants, so that nothing is compiled when burn-in ends."""
    row = tl.program_id(0).to(tl.int64)
    own, target, label = logits + row * stride, targets + row * target_stride, tl.load(labels + row)
    factor, cooling = tl.where(label < 0, 0.0, tl.load(scale)), 1 / temperature
    score = _load(own, tl.maximum(label, 0), CLASSES, WIDTH)
    log_total, _ = _log_total(own, None, 1.0, CLASSES, WIDTH)
    kl, own_total, target_total = 0.0, log_total, 0.0
    if distils:
        if reverse:
            own_total, kl = _log_total(own, target, cooling, CLASSES, WIDTH)
            target_total, _ = _log_total(target, None, cooling, CLASSES, WIDTH)
            kl += target_total - own_total
        else:
            if temperature != 1:
                own_total, _ = _log_total(own, None, cooling, CLASSES, WIDTH)
            target_total, kl = _log_total(target, own, cooling, CLASSES, WIDTH)
            kl += own_total - target_total
    learns = (distils != 0) & ((may_break == 0) | (target_total == target_total))
    tl.debug_barrier()  # Every thread has read the label's score.
    for start in range(0, CLASSES, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        values = _load(own, columns, CLASSES, WIDTH)
        gradient = (tl.exp(values - log_total) - tl.where(columns == label, 1.0, 0.0)) * weight
        if learns:
            ours = values * cooling - own_total
            theirs = _load(target, columns, CLASSES, WIDTH) * cooling - target_total
            chances = tl.exp(ours)
            slope = tl.where(reverse != 0, chances * (ours - theirs - kl), chances - tl.exp(theirs))
            gradient += slope * (kl_weight * temperature)
        tl.store(own + columns, gradient * factor, columns < WIDTH)
    kl = tl.where(learns, kl * temperature * temperature, 0.0)
    tl.store(losses + 2 * row, tl.where(label < 0, 0.0, log_total - score))
    tl.store(losses + 2 * row + 1, tl.where(label < 0, 0.0, kl))


def head_loss(
    logits: Tensor, targets: Tensor | None, classes: int, labels: Tensor, how: Objective
) -> Tensor:
    losses = logits.new_empty(len(logits), 2, dtype=torch.float32)
    others = logits if targets is None else targets
    aligned = classes + -classes % 16  # Reading into the padding lets it load whole vectors.
    _head_loss[len(logits),](
        *(logits, others, logits.stride(0), others.stride(0), labels, losses, how.scale),
        *map(float, (how.weight, how.kl_weight, how.temperature)),
        *map(int, (targets is not None, how.reverse, how.drop_broken_targets)),
        classes,
        aligned if min(logits.stride(0), others.stride(0)) >= aligned else classes,
        num_warps=_WARPS,
    )
    return losses

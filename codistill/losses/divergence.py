"""The maths of one chunk of rows: both losses, and their gradient in closed form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from codistill.errors import InputError


@dataclass(frozen=True)
class Divergence:
    """`weight × T² × KL`, between distributions softened by the temperature T."""

    weight: float = 1.0
    temperature: float = 1.0
    reverse: bool = False
    """KL(own ‖ target) if set, else KL(target ‖ own)."""
    drop_broken_targets: bool = False
    """Learn nothing from a row whose target is NaN, so that a peer's divergence stays its own."""

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise InputError(f"temperature must be positive, not {self.temperature}")
        if not 0 <= self.weight < math.inf:
            raise InputError(f"weight must be zero or positive, not {self.weight}")


def losses_and_gradient(
    logits: Tensor, labels: Tensor | None, peers: Sequence[Tensor], divergence: Divergence
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum over rows of the cross-entropy and of T² × KL, and the weighted total's gradient.

    The target is the mean of the peers' probabilities. Logits must be finite.
    """
    task = distillation = logits.new_zeros((), dtype=accumulation_dtype(logits))
    log_own = _log_softmax(logits, 1.0) if labels is not None else None
    gradient = None

    if log_own is not None and labels is not None:
        task = -log_own.gather(1, labels[:, None]).sum()
        gradient = log_own.exp() if peers else log_own.exp_()

    if peers:
        temperature = divergence.temperature
        if log_own is not None and gradient is not None and temperature == 1:
            own = gradient
        else:
            log_own = _log_softmax(logits, temperature)
            own = log_own.exp()
        log_target = _log_mean(peers, temperature)
        if divergence.drop_broken_targets:
            broken = log_target[:, :1].isnan()  # A softmax spreads one NaN over the whole row.
            if not broken.is_cpu or broken.any():
                log_target = torch.where(broken, log_own, log_target)
        kl, slope = _kl(own, log_own, log_target, divergence.reverse)
        distillation = kl.sum() * temperature**2
        factor = divergence.weight * temperature  # T² from the loss, 1/T from the softening.
        gradient = slope.mul_(factor) if gradient is None else gradient.add_(slope, alpha=factor)

    assert gradient is not None, "there must be labels or peers"
    if labels is not None:
        gradient.scatter_add_(1, labels[:, None], gradient.new_full((len(labels), 1), -1.0))
    return task, distillation, gradient


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _kl(own: Tensor, log_own: Tensor, log_target: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """Each row's KL and its gradient in the softened logits. Overwrites both logarithms."""
    gap = log_own.sub_(log_target)
    if reverse:
        terms = gap.mul_(own)
        kl = terms.sum(1, keepdim=True)
        return kl, terms.addcmul_(own, kl, value=-1)
    target = log_target.exp_()
    return -gap.mul_(target).sum(1), torch.sub(own, target, out=gap)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    dtype = accumulation_dtype(logits)
    if temperature != 1:
        logits = logits.to(dtype) / temperature
    return torch.log_softmax(logits, 1, dtype=dtype)


def _log_mean(peers: Sequence[Tensor], temperature: float) -> Tensor:
    total = _log_softmax(peers[0], temperature)
    for peer in peers[1:]:
        total = torch.logaddexp(total, _log_softmax(peer, temperature))
    return total if len(peers) == 1 else total.sub_(math.log(len(peers)))

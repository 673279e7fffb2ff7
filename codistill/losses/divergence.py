"""The maths of one chunk of rows: its divergences, and their gradient in closed form.

Each shard of the vocabulary works on distributions normalised within its own columns, and sums
them up in a few numbers a row. With every shard's numbers, the chain rule for KL gives the loss,
and the factor by which each row of the shard's gradient must be scaled.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from codistill.errors import InputError
from codistill.losses.logits import VocabShard
from codistill.losses.softmax import Softmax
from codistill.losses.sparse import Sparse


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


class _Slope(NamedTuple):
    """Each row's KL, and its gradient in the softened logits.

    That is `own × our probabilities + extra × tensor`, less `masses` at `columns`.
    """

    kl: Tensor
    own: Tensor
    extra: Tensor | None = None
    tensor: Tensor | None = None
    columns: Tensor | None = None
    masses: Tensor | None = None


class Chunk:
    """Some rows of finite logits, against terms of `(targets for those rows, divergence)`."""

    def __init__(
        self, logits: Tensor, terms: Sequence[tuple[Sequence[Any], Divergence]], shard: VocabShard
    ) -> None:
        temperatures = {divergence.temperature for targets, divergence in terms if targets}
        self._own = {t: Softmax(logits, t, shard) for t in sorted(temperatures)}
        self._terms = len(terms)
        self._parts: list[tuple[int, float, _Dense | _Sparse]] = []
        for n, (targets, divergence) in enumerate(terms):
            if targets and isinstance(targets[0], Sparse):
                # The forward gradient is linear in the target, so this learns from their mean.
                own, share = self._own[divergence.temperature], 1 / len(targets)
                self._parts += [(n, share, _Sparse(own, t, divergence, shard)) for t in targets]
            elif targets:
                own = self._own[divergence.temperature]
                self._parts.append((n, 1.0, _Dense(own, targets, divergence, shard)))
        summaries = [part.summarise() for *_, part in self._parts]
        self._sizes = [len(summary) for summary in summaries]
        self.summary = torch.stack([row for summary in summaries for row in summary])
        """`[a few, rows]`: all that the other shards need."""

    def finish(
        self, summaries: Tensor, scale: Tensor, out: Tensor, counted: Tensor | None = None
    ) -> Tensor:
        """Given every shard's summary, write the weighted total's gradient × `scale` to `out`.

        Returns each term's T² × KL, summed over the rows that are `counted`.
        """
        if counted is not None:
            scale = scale * counted
        sums = summaries.new_zeros(self._terms)
        factors: dict[float, Any] = dict.fromkeys(self._own, 0)
        slopes = []
        for (n, share, part), summary in zip(
            self._parts, summaries.split(self._sizes, 1), strict=True
        ):
            slope, temperature = part.slope(*summary.unbind(1)), part.divergence.temperature
            kl = slope.kl if counted is None else slope.kl * counted
            sums[n] += kl.sum() * (share * temperature**2)
            # T² from the loss, 1/T from the softening.
            factor = scale * (share * part.divergence.weight * temperature)
            factors[temperature] += slope.own * factor
            slopes.append((slope, factor))

        first, *others = ((self._own[t].probabilities, f[:, None]) for t, f in factors.items())
        gradient = torch.mul(*first, out=out if out.dtype == first[0].dtype else first[0])
        for probabilities, factor in others:
            gradient.addcmul_(probabilities, factor)
        for slope, factor in slopes:
            if slope.tensor is not None and slope.extra is not None:
                gradient.addcmul_(slope.tensor, (slope.extra * factor)[:, None])
            if slope.columns is not None and slope.masses is not None:
                gradient.scatter_add_(1, slope.columns, slope.masses * -factor[..., None])
        if gradient is not out:
            out.copy_(gradient)
        return sums


def whole_kl(own: Tensor, target: Tensor, within: Tensor, reverse: bool) -> Tensor:
    """Each row's KL, from `[shards, rows]` of both log totals and of the KL within each shard."""
    log_own, log_target = own.log_softmax(0), target.log_softmax(0)
    first, second = (log_own, log_target) if reverse else (log_target, log_own)
    return (first.exp() * (first - second + within)).sum(0)


class _Dense:
    """Against the mean of some logits' probabilities."""

    def __init__(
        self, own: Softmax, targets: Sequence[Tensor], divergence: Divergence, shard: VocabShard
    ) -> None:
        self.own, self.divergence, self.rank = own, divergence, shard.rank
        self.target = _mean([Softmax(t, divergence.temperature, shard) for t in targets], shard)
        if divergence.drop_broken_targets:
            broken = self.target.log_total.isnan()[:, None]
            if not broken.is_cpu or broken.any():
                self.target.log = torch.where(broken, own.log, self.target.log)
        # Only the forward direction needs the target again.
        spare = self.target.log if divergence.reverse else None
        self.tensor = torch.sub(own.log, self.target.log, out=spare)

    def summarise(self) -> list[Tensor]:
        if self.divergence.reverse:
            within = self.tensor.mul_(self.own.probabilities).sum(1)
        else:
            within = -self.tensor.mul_(self.target.probabilities).sum(1)
            self.tensor = self.target.probabilities
        return [self.own.log_total, self.target.log_total, within]

    def slope(self, own: Tensor, target: Tensor, within: Tensor) -> _Slope:
        kl = whole_kl(own, target, within, self.divergence.reverse)
        log_ours, log_theirs = own.log_softmax(0)[self.rank], target.log_softmax(0)[self.rank]
        ours = log_ours.exp()
        if self.divergence.reverse:
            rows = torch.stack((kl, ours * (log_ours - log_theirs - kl), ours))
        else:
            rows = torch.stack((kl, ours, -log_theirs.exp()))
        if self.divergence.drop_broken_targets:
            rows = torch.where(log_theirs.isnan(), 0, rows)
        return _Slope(rows[0], rows[1], rows[2], self.tensor)


def _mean(targets: list[Softmax], shard: VocabShard) -> Softmax:
    """Several targets must each be normalised before they are mixed: one more collective."""
    if len(targets) == 1:
        return targets[0]
    shares = shard.stack(torch.stack([target.log_total for target in targets])).log_softmax(0)
    total, *others = (
        t.log.add_(s[:, None]) for t, s in zip(targets, shares[shard.rank], strict=True)
    )
    for other in others:
        torch.logaddexp(total, other, out=total)
    return Softmax(total, 1, shard)


class _Sparse:
    """The forward KL over a target's tokens, and its tail as one more class."""

    def __init__(
        self, own: Softmax, target: Sparse, divergence: Divergence, shard: VocabShard
    ) -> None:
        assert not divergence.reverse, "the reverse direction needs every probability"
        self.own, self.divergence, self.rank = own, divergence, shard.rank
        self.entropy, self.tail, masses = target.entropy, target.tail, target.probabilities
        self.counted: Tensor | bool = True
        if divergence.drop_broken_targets:
            self.counted = ~self.entropy.isnan()
            self.entropy, masses = self.entropy.nan_to_num(), masses.nan_to_num()
            masses = masses * self.counted[:, None]
            self.tail = None if self.tail is None else self.tail.nan_to_num() * self.counted
        columns = target.tokens - shard.first
        self.columns = columns.clamp(0, own.log.shape[1] - 1) if shard.group else columns
        self.here = self.columns == columns
        self.masses = masses.to(own.log.dtype) * self.here
        self.score = (own.log.gather(1, self.columns) * self.masses).sum(1)
        self.rest: Tensor | None = None

    def summarise(self) -> list[Tensor]:
        summary = [self.own.log_total, self.masses.sum(1), self.score]
        if self.tail is None:
            return summary
        # Summed afresh: one minus the top tokens' mass would lose a small tail to rounding.
        own = self.own.probabilities
        self.rest = own.scatter_add(1, self.columns, -own.gather(1, self.columns) * self.here)
        return [*summary, self.rest.sum(1)]

    def slope(self, own: Tensor, mass: Tensor, score: Tensor, rest: Tensor | None = None) -> _Slope:
        log_shares = own.log_softmax(0)
        shares = log_shares.exp()
        kl = -self.entropy - (score + mass * log_shares).sum(0)
        extra = None
        if self.tail is not None and rest is not None:
            own_tail = (shares * rest).sum(0).clamp(min=1e-30)
            kl -= self.tail * own_tail.log()
            extra = -self.tail * shares[self.rank] / own_tail
        ours = shares[self.rank] * self.counted
        return _Slope(kl, ours, extra, self.rest, self.columns, self.masses)

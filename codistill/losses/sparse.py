"""Distributions over a few tokens for each row, and ways to cut a dense one down to that."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.losses.logits import VocabShard
from codistill.losses.softmax import Softmax
from codistill.ops.reference import floored


@dataclass(frozen=True)
class Sparse:
    """A target that is already softened, at the temperature of the loss that will use it."""

    tokens: Tensor  # [rows, k]
    probabilities: Tensor  # [rows, k]
    entropy: Tensor  # [rows]; it turns the cross-entropy into a KL, and is NaN in a broken row
    tail: Tensor | None = None  # [rows], the mass of all other tokens, as one more class

    @classmethod
    def of_top(cls, tokens: Tensor, masses: Tensor) -> Self:
        """From `top_k`."""
        return cls(tokens, masses[:, :-1], torch.special.entr(masses).sum(1), masses[:, -1])

    @classmethod
    def of_draws(cls, tokens: Tensor, entropy: Tensor) -> Self:
        """From `sample`."""
        return cls(tokens, entropy.new_full(tokens.shape, 1 / tokens.shape[1]), entropy[:, 0])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        tail = None if self.tail is None else self.tail[rows]
        return type(self)(self.tokens[rows], self.probabilities[rows], self.entropy[rows], tail)


@dataclass(frozen=True)
class Labels:
    """A target that is certain of one token in each row. A row with a negative one is spare."""

    tokens: Tensor  # [rows]

    def __getitem__(self, rows: slice) -> Sparse:
        tokens = self.tokens[rows, None].clamp(min=0)
        ones = torch.ones(tokens.shape, device=tokens.device)
        return Sparse(tokens, ones, ones[:, 0] * 0)


def top_k(logits: Tensor, k: int, temperature: float, shard: VocabShard) -> tuple[Tensor, Tensor]:
    """Each row's k likeliest tokens, and k + 1 masses: theirs, then the tail's."""
    own = Softmax(floored(logits), temperature, shard)
    masses, tokens = own.probabilities.topk(min(k, logits.shape[1]))
    tail = own.probabilities.scatter_(1, tokens, 0).sum(1, keepdim=True)
    if shard.group:  # The top k are among the shards' own top k.
        short = (0, k - masses.shape[1])
        masses, tokens = (F.pad(t, short) for t in (masses, tokens + shard.first))
        stacked = shard.stack(torch.cat((own.log_total[:, None], tail, masses), 1))
        stacked = stacked[..., 1:] * stacked[..., :1].softmax(0)
        candidates = torch.cat(list(stacked[..., 1:]), 1)
        masses, best = candidates.topk(k)
        tokens = torch.cat(list(shard.stack(tokens)), 1).gather(1, best)
        tail = stacked[..., :1].sum(0) + candidates.scatter_(1, best, 0).sum(1, keepdim=True)
    return tokens, torch.cat((masses, tail), 1)


def sample(
    logits: Tensor, k: int, temperature: float, shard: VocabShard, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """k tokens drawn from each row, and an unbiased estimate of its entropy, `[rows, 1]`.

    The draws are evenly spaced through the cumulative distribution, from the row's uniform
    offset. That keeps each token's expected count, with less variance than independent draws.
    """
    own = Softmax(floored(logits), temperature, shard)
    shares = shard.stack(own.log_total).softmax(0)
    points = (torch.arange(k, device=logits.device) + offsets[:, None]) / k
    starts = shares.cumsum(0) - shares
    # Each point belongs to the last shard that starts at or before it, and has any mass.
    reached = (starts[:, :, None] <= points) & (shares[:, :, None] > 0)
    mine = reached[shard.rank] & ~reached[shard.rank + 1 :].any(0)
    share = shares[shard.rank, :, None]
    cumulative = own.probabilities.cumsum(1)
    # Short of 1, so that rounding cannot reach past the last token that has any mass.
    within = ((points - starts[shard.rank, :, None]) / share).clamp(0, 1 - 1e-6)
    tokens = torch.searchsorted(cumulative, within * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # Only a broken row goes past the end.
    surprise = torch.where(mine, -(own.probabilities.gather(1, tokens) * share).log(), 0)
    entropy = surprise.mean(1, keepdim=True) + share * 0  # NaN in a broken row
    return shard.stack((tokens + shard.first) * mine).sum(0), shard.stack(entropy).sum(0)


def log_probabilities(logits: Tensor, tokens: Tensor, shard: VocabShard) -> Tensor:
    """Of each row's `tokens`, `[rows, k]`."""
    tokens = tokens - shard.first
    nearest = tokens.clamp(0, logits.shape[1] - 1)
    own = logits.logsumexp(1, keepdim=True), logits.gather(1, nearest) * (nearest == tokens)
    stacked = shard.stack(torch.cat(own, 1))
    return stacked[..., 1:].sum(0) - stacked[..., :1].logsumexp(0)


def argmax(logits: Tensor, shard: VocabShard) -> Tensor:
    best, tokens = logits.max(1)
    winners = shard.stack(best).argmax(0, keepdim=True)
    return shard.stack(tokens + shard.first).gather(0, winners)[0]

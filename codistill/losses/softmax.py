"""A softmax over one rank's columns, and what it takes to make it the whole vocabulary's."""

from functools import cached_property

import torch
from torch import Tensor

from codistill.losses.logits import VocabShard, accumulation_dtype


class Softmax:
    """Of finite `logits / temperature`, normalised within this shard.

    A softmax over the shards' `log_total`s gives each shard's share of the whole distribution.
    """

    def __init__(self, logits: Tensor, temperature: float, shard: VocabShard) -> None:
        dtype = accumulation_dtype(logits)
        if temperature != 1:
            logits = logits.to(dtype) / temperature
        self.log = torch.log_softmax(logits, 1, dtype=dtype)
        # Either way, it is NaN in a row that holds one: a softmax spreads that over the row.
        self.log_total = logits.amax(1) - self.log.amax(1) if shard.group else self.log[:, 0] * 0

    @cached_property
    def probabilities(self) -> Tensor:
        """These take the memory of `log`, so read that first."""
        probabilities = self.log.exp_()
        del self.log
        return probabilities

"""Where the sequences are, among tokens that lie end to end."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Sequences:
    cu_seqlens: Tensor  # [sequences + 1] int32, where each sequence starts
    positions: Tensor  # [tokens], each token's place in its sequence
    max_length: int

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """`(count, length)` for each stretch of equally long sequences. Only for the host."""
        lengths = self.cu_seqlens.diff().tolist()
        return [(len(list(run)), length) for length, run in groupby(lengths)]

    @cached_property
    def slots(self) -> Tensor:
        """Each token's place in a flattened `[sequences, max_length]`."""
        return ((self.positions == 0).cumsum(0) - 1) * self.max_length + self.positions

    @cached_property
    def bounds(self) -> Tensor:
        """`[2, tokens]`: where each token's sequence starts, and where the next one does."""
        tokens = torch.arange(len(self.positions), device=self.positions.device, dtype=torch.int32)
        following = torch.searchsorted(self.cu_seqlens, tokens, right=True)
        return self.cu_seqlens[torch.stack((following - 1, following))]

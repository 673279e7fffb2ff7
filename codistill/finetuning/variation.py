"""Variations on a task's rows. A teacher can label any text, so no student need see a row twice."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.data.tokenizer.vocabulary import Vocabulary

_SPLICED = 0.5
_REPLACED = 0.2
"""The mean share of a row's tokens. Rare tokens, which carry the meaning, go more often."""
_NEIGHBOURS = 30
_MOST_TOKENS = 1 << 15
"""The search for neighbours takes a time that grows with the square of this."""


class Tokens(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray


class Variation:
    """`text` has the tokens of all the rows, and `embeddings` is the teacher's table of words."""

    def __init__(
        self, text: np.ndarray, max_length: int, vocabulary: Vocabulary, embeddings: Tensor
    ) -> None:
        self._max_length, self._sep = max_length, vocabulary.special_ids["sep"]
        self._continues = vocabulary.word_parts()[0]
        counts = np.bincount(text, minlength=len(vocabulary))
        commonest = np.argsort(-counts, kind="stable")
        known = commonest[~np.isin(commonest, vocabulary.reserved_ids)][:_MOST_TOKENS]
        used = known[counts[known] > 0]
        nearest = known[nearest_rows(embeddings[known], len(used), _NEIGHBOURS)]
        self._neighbours = np.tile(np.arange(len(counts))[:, None], nearest.shape[1])
        self._neighbours[used] = nearest
        rarity = np.maximum(1, counts) ** -0.25
        self._chances = _REPLACED * rarity / np.average(rarity, weights=counts)

    def __call__(self, row: Tokens, other: Tokens, rng: np.random.Generator) -> Tokens:
        """The row may end as the `other` does, and some of its tokens become similar ones."""
        if rng.random() < _SPLICED and self._is_one_text(row) and self._is_one_text(other):
            end, start = rng.choice(self._cuts(row)[1:]), rng.choice(self._cuts(other)[:-1])
            if end + len(other.ids) - start <= self._max_length:
                parts = zip(row, other, strict=True)
                row = Tokens(*(np.append(head[:end], tail[start:]) for head, tail in parts))
        replaced = rng.random(len(row.ids)) < rng.uniform(0, 2) * self._chances[row.ids]
        choices = rng.integers(self._neighbours.shape[1], size=len(row.ids))
        return row._replace(ids=np.where(replaced, self._neighbours[row.ids, choices], row.ids))

    def _is_one_text(self, row: Tokens) -> bool:
        return len(row.ids) > 2 and self._sep not in row.ids[:-1]

    def _cuts(self, row: Tokens) -> list[int]:
        """The start of the text, those of its later words, and its end."""
        return [1, *(2 + np.flatnonzero(~self._continues[row.ids[2:-1]])), len(row.ids) - 1]


def nearest_rows(table: Tensor, first: int, count: int) -> np.ndarray:
    """For each of the `first` rows, the others at the smallest angles about the table's mean."""
    table = table.double()
    # Sums of small whole numbers are exact, so every kind of processor finds the same rows.
    table = F.normalize(table - table.mean(0)).mul_(1024).round_().float()
    found = [
        (part @ table.T).topk(min(count + 1, len(table))).indices[:, 1:]
        for part in table[:first].split(1024)
    ]
    return torch.cat(found).numpy()

"""Training examples in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    input_ids: np.ndarray  # [rows, length], already masked; padding is 0
    segment_ids: np.ndarray  # [rows, length]
    lengths: np.ndarray  # [rows]
    labels: np.ndarray  # [rows, length], the original token where masked and -1 elsewhere
    next_sentence_labels: np.ndarray  # [rows], 1 if the second segment is random

    @classmethod
    def filler(cls) -> "Rows":
        """One token with nothing masked, for a rank that must run the model but has no rows."""
        zeros = np.zeros((1, 1), int)
        return cls(zeros, zeros, np.array([1]), zeros - 1, zeros[0])

    @property
    def size(self) -> int:
        return len(self.lengths)

    @property
    def original_ids(self) -> np.ndarray:
        return np.where(self.labels >= 0, self.labels, self.input_ids)

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(array[index] for array in self))


def spans(counts: np.ndarray, index: np.ndarray) -> np.ndarray:
    """With groups of these `counts` laid end to end: the members of the groups in `index`."""
    starts, counts = (counts.cumsum() - counts)[index], counts[index]
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Join rows, which may have come from shards of different lengths."""
    if len(parts) == 1:
        return parts[0]
    length = max(part.input_ids.shape[1] for part in parts)

    def widen(array: np.ndarray, name: str) -> np.ndarray:
        if array.ndim == 1 or array.shape[1] == length:
            return array
        fill = -1 if name == "labels" else 0
        return np.pad(array, ((0, 0), (0, length - array.shape[1])), constant_values=fill)

    return Rows(
        *(np.concatenate([widen(getattr(p, name), name) for p in parts]) for name in Rows._fields)
    )

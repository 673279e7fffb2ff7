"""Some of a job's data, from which the sizes of its batches are estimated."""

from contextlib import closing
from typing import NamedTuple, Self

import numpy as np

from codistill.data.loader import Request
from codistill.spec.run import RunSpec

_MOST_SAMPLES, _MOST_TOKENS = 1024, 1 << 18


class DataSample(NamedTuple):
    lengths: np.ndarray
    predictions: np.ndarray
    """These two have an entry for each sequence. Masks are counted when there are most."""
    samples: int
    """A packed sample holds several sequences."""

    @classmethod
    def read(cls, spec: RunSpec) -> Self:
        count = min(_MOST_SAMPLES, int(_MOST_TOKENS / max(1, spec.data.tokens_per_sample)))
        with closing(spec.samples()) as source:
            rows = source.read(Request(0, 0, count, extra_masking=spec.config.data.extra_masking))
        return cls(rows.lengths.astype(float), (rows.labels >= 0).sum(1).astype(float), count)

    def usual(self, each: np.ndarray, size: int) -> float:
        """The mean total of a figure for each sequence, over a batch of `size` samples."""
        return float(each.sum() * size / self.samples)

    def largest(self, each: np.ndarray, size: int) -> float:
        """The same for one of a run's largest batches, two standard deviations above the mean."""
        sequences = size * len(each) / self.samples
        spread = 2 * each.std() * sequences**0.5
        return float(min(self.usual(each, size) + spread, each.max() * sequences))

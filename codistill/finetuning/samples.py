"""A task's rows as the trainer's samples."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from codistill.data.loader import Request, SampleSource
from codistill.data.rows import Rows
from codistill.data.seeds import derive_seed
from codistill.finetuning.rows import TokenRow
from codistill.models.families import TaskShape


class TaskSamples(SampleSource):
    """They are held in memory. In place of a next-sentence label, each row has its number."""

    remote = False

    def __init__(self, samples: Sequence[Sequence[TokenRow]]) -> None:
        rows, self.size = list(chain.from_iterable(samples)), len(samples)
        self._first_rows = np.cumsum([0, *map(len, samples)])
        self.lengths = np.array([len(row.ids) for row in rows])
        self._starts = self.lengths.cumsum() - self.lengths
        self.ids = np.fromiter(chain.from_iterable(row.ids for row in rows), np.int32)
        self.segments = np.fromiter(chain.from_iterable(row.segments for row in rows), np.int8)
        self.tags = np.full(len(self.ids), -1, np.int16)
        for start, row in zip(self._starts, rows, strict=True):
            if row.tags:
                self.tags[start + np.array(row.marked)] = row.tags
        self.labels = np.array([row.label for row in rows], np.float32)

    @property
    def labelled(self) -> bool:
        return bool((self.tags >= 0).any() or np.isfinite(self.labels).any())

    @property
    def checksum(self) -> int:
        arrays = self.lengths, self.ids, self.segments, self.tags, self.labels
        return zlib.crc32(repr([zlib.crc32(each.data) for each in arrays]).encode())

    def count_outputs(self, task: TaskShape) -> int:
        """A model gives one for each row, and a tagger one for each token."""
        return len(self.ids if task.kind == "tags" else self.lengths)

    def read(self, request: Request) -> Rows:
        first, size = request.own_slice()
        places = (divmod(at, self.size) for at in range(first, first + size))
        chosen = (_order(self.size, request.seed, epoch)[at] for epoch, at in places)
        numbers = np.concatenate([np.arange(*self._first_rows[n : n + 2]) for n in chosen])
        lengths = self.lengths[numbers]
        real = np.arange(lengths.max()) < lengths[:, None]
        tokens = (self._starts[numbers, None] + np.arange(lengths.max())) * real
        tags = np.where(real, self.tags[tokens], -1)
        return Rows(self.ids[tokens] * real, self.segments[tokens] * real, lengths, tags, numbers)

    def close(self) -> None:
        """It has no files."""


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    """Labelled files are often sorted by class, so a shuffle within blocks would not do."""
    return np.random.PCG64(derive_seed(seed, epoch)).random_raw(size).argsort()

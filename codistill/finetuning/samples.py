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
from codistill.finetuning.variation import Tokens, Variation


class TaskSamples(SampleSource):
    """They are held in memory. In place of a next-sentence label, each row has its number."""

    remote = False
    variation: Variation | None = None
    """It changes every unlabelled sample, and half of the labelled, which lose their labels."""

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
        self._has_label = np.isfinite(self.labels) | np.array([bool(row.tags) for row in rows])

    @property
    def labelled(self) -> bool:
        return bool(self._has_label.any())

    @property
    def checksum(self) -> int:
        arrays = self.lengths, self.ids, self.segments, self.tags, self.labels
        return zlib.crc32(repr([zlib.crc32(each.data) for each in arrays]).encode())

    def read(self, request: Request) -> Rows:
        first, size = request.own_slice()
        rows = [row for at in range(first, first + size) for row in self._sample(request.seed, at)]
        lengths = np.array([len(tokens.ids) for tokens, _, _ in rows])
        ids, segments = np.zeros((2, len(rows), lengths.max()), np.int32)
        tags = np.full_like(ids, -1)
        for at, (tokens, own_tags, _) in enumerate(rows):
            place = at, slice(lengths[at])
            ids[place], segments[place], tags[place] = tokens.ids, tokens.segments, own_tags
        return Rows(ids, segments, lengths, tags, np.array([number for _, _, number in rows]))

    def _sample(self, seed: int, at: int) -> list[tuple[Tokens, np.ndarray | int, int]]:
        """Each row's tokens, tags and number. A varied row has -1 for those last two."""
        epoch, place = divmod(at, self.size)
        sample = _order(self.size, seed, epoch)[place]
        numbers = range(*self._first_rows[sample : sample + 2])
        if self.variation:
            rng = np.random.default_rng(derive_seed(seed, "variation", at))
            if not self._has_label[numbers[-1]] or rng.random() < 0.5:
                others = rng.integers(len(self.lengths), size=len(numbers))
                pairs = zip(map(self._tokens, numbers), map(self._tokens, others), strict=True)
                return [(self.variation(row, other, rng), -1, -1) for row, other in pairs]
        return [(self._tokens(n), self.tags[self._span(n)], n) for n in numbers]

    def _span(self, number: int) -> slice:
        return slice(self._starts[number], self._starts[number] + self.lengths[number])

    def _tokens(self, number: int) -> Tokens:
        return Tokens(self.ids[self._span(number)], self.segments[self._span(number)])

    def close(self) -> None:
        """It has no files."""


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    """Labelled files are often sorted by class, so a shuffle within blocks would not do."""
    return np.random.PCG64(derive_seed(seed, epoch)).random_raw(size).argsort()

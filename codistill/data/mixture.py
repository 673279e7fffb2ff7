"""One stream of samples drawn from several sources, each in proportion to its weight."""

import math
from collections.abc import Sequence
from fractions import Fraction

from codistill.data.loader import Request, SampleSource
from codistill.data.rows import Rows, concatenate
from codistill.data.seeds import derive_seed


class Mixture(SampleSource):
    """The sources take turns as evenly as their weights allow. Each has its own epochs."""

    def __init__(self, sources: Sequence[SampleSource], weights: Sequence[float]) -> None:
        self.sources = sources
        exact = list(map(Fraction, weights))
        self._shares = [weight / sum(exact[n:]) for n, weight in enumerate(exact)]

    @property
    def remote(self) -> bool:
        return any(source.remote for source in self.sources)

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` come from each source. Each shares what is left."""
        counts: list[int] = []
        for share in self._shares:
            counts.append(math.floor((samples - sum(counts)) * share + Fraction(1, 2)))
        return counts

    def read(self, request: Request) -> Rows:
        first, size = request.own_slice()
        spans = zip(self.sources, self.counts(first), self.counts(first + size), strict=True)
        requests = (
            (source, Request(derive_seed(request.seed, number), start, stop - start))
            for number, (source, start, stop) in enumerate(spans)
            if stop > start
        )
        extra = request.extra_masking
        return concatenate([each.read(own._replace(extra_masking=extra)) for each, own in requests])

    def close(self) -> None:
        for source in self.sources:
            source.close()

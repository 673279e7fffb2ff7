"""What a head learns from."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from codistill.losses.divergence import Divergence
from codistill.losses.logits import LazyLogits
from codistill.losses.sparse import Labels, Sparse
from codistill.ops.reference import floored


class Target(Protocol):
    """Logits or a sparse distribution. The loss asks for each of `row_chunks` once, in order."""

    def __getitem__(self, rows: slice, /) -> Tensor | Sparse: ...


class Term(NamedTuple):
    """One loss: a divergence from the mean of the targets' probabilities, or zero without any."""

    targets: Sequence[Target]
    divergence: Divergence

    @classmethod
    def of_labels(cls, labels: Tensor, weight: float = 1.0) -> Self:
        """The cross-entropy, which is the KL from a target that is certain."""
        return cls([Labels(labels)], Divergence(weight))

    @property
    def labels(self) -> Tensor | None:
        """If it is a cross-entropy."""
        return next((each.tokens for each in self.targets if isinstance(each, Labels)), None)

    def read(self, rows: slice) -> tuple[list[Tensor | Sparse], Divergence]:
        """The term for these rows, with logits that are finite."""
        return [_read(target, rows) for target in self.targets], self.divergence


def _read(target: Target, rows: slice) -> Tensor | Sparse:
    values = target[rows]
    if isinstance(values, Sparse) or (isinstance(target, LazyLogits) and target.finite):
        return values
    return floored(values)

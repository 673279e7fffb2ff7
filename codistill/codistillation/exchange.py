"""How a `Codistiller` gets its peers' predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from codistill.errors import InputError
from codistill.losses import LazyLogits, Logits, Target

Heads = dict[str, Logits]
"""One model's logits, by the name of the head."""
Predictions = Mapping[str, Target]
"""The same, in any form that the loss can read."""


class Exchange(ABC):
    """`step` is always the number of steps completed."""

    @property
    @abstractmethod
    def bytes_sent(self) -> int:
        """What this rank has sent to other teams."""

    @abstractmethod
    def predictions(self, step: int, own: Heads, inputs: Any) -> Sequence[Predictions]:
        """After burn-in, each peer's for `inputs`, on which this model produced `own`."""

    def settle(self, step: int, own: Callable[[], Heads], inputs: Any) -> Hashable:
        """As `TargetSource.settle`, for `predictions`."""
        return None

    def work_ahead(self, step: int, inputs: Any) -> None:
        """A hint that `predictions` will be called with these next."""
        return

    def advance(self, step: int) -> None:
        """Called after each step."""
        return

    def report(self, step: int) -> dict[str, float]:
        """Figures for a log."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        return


def heads(outputs: Any) -> Heads:
    """Find the logits in a model's output: a tensor, or a mapping or tuple that holds some."""
    if isinstance(outputs, Tensor | LazyLogits):
        outputs = {"logits": outputs}
    elif isinstance(outputs, tuple | list):
        outputs = dict(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    found = {
        str(name): value
        for name, value in (outputs.items() if isinstance(outputs, Mapping) else ())
        if isinstance(value, Tensor | LazyLogits) and len(value.shape) >= 2
    }
    if not found:
        raise InputError("expected logits: a [..., classes] tensor, or a mapping or tuple of them")
    return found

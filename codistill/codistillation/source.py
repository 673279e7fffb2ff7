"""What every source of targets provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor


class TargetSource(ABC):
    """Adds a loss: the divergence of a model's predictions from this source's targets."""

    @abstractmethod
    def targets(self, outputs: Any, inputs: Any) -> dict[str, list[Any]]:
        """By head, the targets for `inputs`, on which the model gave `outputs`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...

    def settle(self, inputs: Any, outputs: Callable[[], Any]) -> Hashable:
        """Do now whatever `targets` would do only this once, so that `targets` can be replayed.

        The result is equal whenever the work that is left for `targets` is the same.
        """
        return None

    def step(self) -> None:
        """Called after each optimizer step."""
        return

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to other teams since this object was made."""
        return 0

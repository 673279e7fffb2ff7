"""What every way of averaging parameters provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor


class ParameterSync(ABC):
    """Rewrites a team's parameters after an optimizer step, from those of other teams."""

    bytes_sent = 0
    """What this rank has sent to other teams since this object was made."""

    @abstractmethod
    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        return

"""What every way of averaging parameters provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from codistill.distributed.teams import Teams
from codistill.storage.urls import Location
from codistill.sync.config import DiLoCoConfig


class ParameterSync(ABC):
    """Rewrites a team's parameters after an optimizer step, from those of other teams."""

    bytes_sent = 0
    """What this rank has sent to other teams since this object was made."""
    shared_step = 0
    """Where teams go at their own pace, the step of the fastest. The others skip ahead to it."""

    def begin(self, step: int, last_step: int, tokens_per_step: float) -> None:
        """The trainer calls this before a job's first step, once any saved state is loaded."""
        return

    @abstractmethod
    def step(self) -> None: ...

    def report(self) -> dict[str, float]:
        """Figures for a log."""
        return {}

    def close(self) -> None:
        return

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        return


class Sending(NamedTuple):
    """Bytes that leave a team after step `first`, and again every so many steps."""

    first: int
    every: int
    size: float
    steps_in_flight: float = 0
    """The steps that go on while they travel."""


@dataclass(frozen=True)
class Averaging(ABC):
    """A way of averaging, with a job's options. It is all that the rest of the trainer knows."""

    config: DiLoCoConfig
    num_teams: int
    team: int
    """The job's first."""
    folder: Location | None

    prefix: ClassVar[str] = "diloco"
    """That of its state in a snapshot."""
    saved_copies: ClassVar[int] = 2
    """How many fp32 copies of the parameters that state holds."""

    @abstractmethod
    def build(
        self, model: nn.Module, teams: Teams, resumed: Mapping[str, Any], tag: str
    ) -> ParameterSync:
        """`resumed` holds the settings of the job's snapshot, and `tag` names the vocabulary."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def traffic(self, parameters: int) -> Iterator[Sending]: ...

    @abstractmethod
    def working_bytes(self, parameters: int, largest: int) -> float:
        """The peak of its temporary tensors, if the largest parameter has `largest` values."""

    def outdated(self, resumed: Mapping[str, Any], regrouped: bool) -> list[str]:
        """The prefixes of the saved state that other settings or other teams make useless."""
        return []

"""Where a team's rows of metrics go."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

Row = Mapping[str, float]


class MetricsSink(ABC):
    """Held by a team's first rank. `step` counts the steps completed, across phases."""

    @abstractmethod
    def write(self, step: int, row: Row) -> None: ...

    def tick(self) -> None:
        """Called after every step, whether or not it has a row."""
        return

    def close(self, step: int) -> None:
        """Called when the job stops without an error."""
        return

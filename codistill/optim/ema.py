"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from codistill.distributed.dtensor import fill, local


class MovingAverage(nn.Module):
    """It averages only the weights after each step, so the starting ones leave no trace.

    Its parameters and buffers come in the model's order, so it can be sent in the model's place.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self.decay, self.steps, self.live = decay, 0, dict(model.named_parameters())
        copies = (nn.Parameter(w.detach().clone(), requires_grad=False) for w in self.live.values())
        self.averages = nn.ParameterList(copies)
        for number, buffer in enumerate(model.buffers()):
            self.register_buffer(f"buffer_{number}", buffer)

    @property
    def by_name(self) -> dict[str, Tensor]:
        return {name: w.data for name, w in zip(self.live, self.averages, strict=True)}

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        torch._foreach_lerp_(*self._parts(), (1 - self.decay) / (1 - self.decay**self.steps))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside this, the model has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """The averages are saved as the model, so this holds the weights that are being trained."""
        live = {f"live.{name}": weight.data for name, weight in self.live.items()}
        return {"steps": torch.tensor(self.steps)} | live

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        """`state` has the averages too, as `average.NAME`."""
        self.steps = int(state["steps"])
        for name, average in self.by_name.items():
            fill(average, state[f"average.{name}"])

    def _parts(self) -> tuple[list[Tensor], list[Tensor]]:
        return [local(w.data) for w in self.averages], [local(w.data) for w in self.live.values()]

    @torch.no_grad()
    def _swap(self) -> None:
        for average, weight in zip(*self._parts(), strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)

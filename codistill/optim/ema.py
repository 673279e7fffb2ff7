"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from codistill.distributed.dtensor import fill
from codistill.optim.parameters import Parameters


class MovingAverage(nn.Module):
    """It averages only the weights after each step, so the starting ones leave no trace.

    Its parameters and buffers come in the model's order, so it can be sent in the model's place.
    """

    def __init__(self, model: nn.Module, parameters: Parameters, decay: float) -> None:
        """`parameters` holds the model's, and perhaps others that are trained beside them."""
        super().__init__()
        self.decay, self.live, self.averaged = decay, parameters, parameters.frozen_copy()
        self.by_name = {name: self.averaged.weights[name] for name, _ in model.named_parameters()}
        self.steps = torch.zeros((), dtype=torch.int64, device=parameters.values.device)
        self.averages = nn.ParameterList(nn.Parameter(w, False) for w in self.by_name.values())
        for number, buffer in enumerate(model.buffers()):
            self.register_buffer(f"buffer_{number}", buffer)

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        share = (1 - self.decay) / (1 - self.decay ** self.steps.double())
        for average, weight in zip(self.averaged.parts, self.live.parts, strict=True):
            average.lerp_(weight, share.to(weight.dtype))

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
        live = {f"live.{name}": self.live.weights[name].data for name in self.by_name}
        return {"steps": self.steps} | live

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        """`state` has the averages too, as `average.NAME`."""
        self.steps.copy_(state["steps"])
        for name, average in self.by_name.items():
            fill(average, state[f"average.{name}"])

    def _swap(self) -> None:
        for average, weight in zip(self.averaged.parts, self.live.parts, strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)

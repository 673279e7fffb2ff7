"""Stale copies of other teams' models, and their forward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codistill.codistillation.exchange import Heads, heads
from codistill.comm import codec
from codistill.comm.formats import WeightFormat
from codistill.distributed.dtensor import fill, is_sharded
from codistill.distributed.teams import Teams
from codistill.ops.transfer import send

Forward = Callable[[nn.Module, Any], Any]


class _Ahead(NamedTuple):
    inputs: Any
    among: Sequence[int]
    predictions: list[Heads]


class Peers:
    def __init__(
        self, models: Mapping[int, nn.Module], teams: Teams, forward: Forward, dropout: bool
    ) -> None:
        self.models = {n: model.requires_grad_(False).train(dropout) for n, model in models.items()}
        self.teams, self.forward, self.dropout = teams, forward, dropout
        self.device = next(next(iter(models.values())).parameters()).device
        self._stream = None if self.device.type in ("cpu", "meta") else torch.Stream(self.device)
        self._ahead: _Ahead | None = None

    def predict(self, inputs: Any, among: Sequence[int]) -> list[Heads]:
        ahead = self._take_ahead()
        if ahead and ahead.inputs is inputs and ahead.among == among:
            return ahead.predictions
        return self._run(inputs, among)

    def work_ahead(self, inputs: Any, among: Sequence[int]) -> None:
        """Make the predictions that will be asked for next, on a side stream if there is one."""
        if self.dropout:  # Its masks must come from the random state of the step that uses them.
            return
        if self._stream:
            self._stream.wait_stream(torch.accelerator.current_stream())
        with self._stream or nullcontext():
            self._ahead = _Ahead(inputs, among, self._run(inputs, among))

    def install(self, team: int, payload: Tensor | None, format: WeightFormat) -> None:
        """The leader has the payload and passes it on, so that it crosses between teams once."""
        self._take_ahead()
        model = self.models[team]
        if is_sharded(model):
            return codec.decode(payload, model, format, self.teams.team_group)
        if payload is None:
            size = codec.encoded_size(model, format)
            payload = torch.empty(size, dtype=torch.uint8, device=self.device)
        payload = send(payload, self.device)
        if self.teams.team_size > 1:
            dist.broadcast(payload, group=self.teams.team_group, group_src=0)
        codec.decode(payload, model, format)

    def state_dict(self, among: Sequence[int]) -> dict[str, Tensor]:
        return {
            f"{team}.{name}": weight
            for team in among
            for name, weight in codec.weights_of(self.models[team]).items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> list[int]:
        """Returns the peers that `state` holds."""
        self._take_ahead()
        held = [team for team in self.models if self.state_dict([team]).keys() <= state.keys()]
        for name, weight in self.state_dict(held).items():
            fill(weight, state[name])
        return held

    @torch.no_grad()
    def _run(self, inputs: Any, among: Sequence[int]) -> list[Heads]:
        return [heads(self.forward(self.models[team], inputs)) for team in among]

    def _take_ahead(self) -> _Ahead | None:
        ahead, self._ahead = self._ahead, None
        if ahead and self._stream:
            torch.accelerator.current_stream().wait_stream(self._stream)
        return ahead

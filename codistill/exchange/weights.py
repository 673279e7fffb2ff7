"""Targets from stale copies of the other teams' models."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codistill.collectives import flat_dist_call
from codistill.exchange.source import Heads, heads
from codistill.teams import Teams


class WeightSwap:
    """Holds a copy of each peer, refreshed every `every` steps, and runs it on our inputs."""

    def __init__(
        self,
        model: nn.Module,
        teams: Teams,
        every: int,
        peer_dropout: bool,
        forward: Callable[[nn.Module, Any], Any],
    ) -> None:
        self.model, self.teams, self.every, self.forward = model, teams, every, forward
        self.peers = {
            team: copy.deepcopy(model).requires_grad_(False).train(peer_dropout)
            for team in range(teams.num_teams)
            if team != teams.team
        }
        self.received = False
        self.bytes_sent = 0

    def predictions(self, own: Heads, inputs: Any) -> list[Heads]:
        if not self.received:  # There was no burn-in, so no step has ended it.
            self._swap()
        with torch.no_grad():
            return [heads(self.forward(peer, inputs)) for peer in self.peers.values()]

    def advance(self, steps_since_burnin: int) -> None:
        if steps_since_burnin % self.every == 0:
            self._swap()

    def _swap(self) -> None:
        """Leaders trade weights and pass them on, so one copy crosses between two teams."""
        teams = self.teams
        if teams.team_rank == 0:
            for team in range(teams.num_teams):
                weights = _weights(self.peers.get(team, self.model)).values()
                flat_dist_call(weights, dist.broadcast, group=teams.peer_group, group_src=team)
            self.bytes_sent += len(self.peers) * sum(weight.nbytes for weight in weights)
        if teams.team_size > 1:
            for peer in self.peers.values():
                weights = _weights(peer).values()
                flat_dist_call(weights, dist.broadcast, group=teams.dp_group, group_src=0)
        self.received = True

    def state_dict(self) -> dict[str, Tensor]:
        return self._peer_weights() if self.received else {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.received = bool(state)
        if self.received:
            for name, weight in self._peer_weights().items():
                weight.copy_(state[name])

    def _peer_weights(self) -> dict[str, Tensor]:
        return {
            f"{team}.{name}": weight
            for team, peer in self.peers.items()
            for name, weight in _weights(peer).items()
        }


def _weights(model: nn.Module) -> dict[str, Tensor]:
    # Through `.data`, a swap between forward and backward does not look like an in-place edit.
    return {name: t.data for name, t in (*model.named_parameters(), *model.named_buffers())}

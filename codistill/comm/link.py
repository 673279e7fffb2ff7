"""Tensors on their way between this rank and its counterparts in other teams."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.distributed.teams import Teams
from codistill.ops.transfer import send, to_host


class Transfer(NamedTuple):
    outgoing: Tensor
    incoming: list[Tensor]
    works: list[dist.Work]
    device: torch.device

    def wait(self) -> list[Tensor]:
        """What each peer sent."""
        for work in self.works:
            work.wait()
        return [send(tensor, self.device) for tensor in self.incoming]


class Link:
    def __init__(self, teams: Teams, peers_of: Callable[[int, int], list[int]]) -> None:
        """`peers_of(team, num_teams)` gives the teams from which one receives."""
        self.group, count = teams.peer_group, teams.num_teams
        self.peers = peers_of(teams.team, count)
        self.listeners = [n for n in range(count) if teams.team in peers_of(n, count)]
        self.bytes_sent = 0

    def start(
        self,
        outgoing: Tensor,
        lengths: Sequence[int] | None = None,
        into: list[Tensor] | None = None,
    ) -> Transfer:
        """Send to the listeners and receive from the peers, without waiting for either.

        `lengths` gives each peer's first dimension, if that may differ from ours. What the peers
        send arrives `into` those tensors, if the backend can reach them.
        """
        device = outgoing.device
        if dist.get_backend(self.group) == "gloo":  # It sends from the host only.
            outgoing = to_host(outgoing)
        outgoing = outgoing.contiguous()
        lengths = lengths or [len(outgoing)] * len(self.peers)
        incoming = into if into and outgoing.device == device else []
        incoming = incoming or [outgoing.new_empty((n, *outgoing.shape[1:])) for n in lengths]
        works = self._post([outgoing] * len(self.listeners), incoming)
        return Transfer(outgoing, incoming, works, device)

    def scatter(self, outgoing: Tensor) -> Transfer:
        """Cut a host tensor into a part for each team, and receive the peers' parts for ours."""
        parts = outgoing.tensor_split(self.group.size())
        incoming = [torch.empty_like(parts[self.group.rank()]) for _ in self.peers]
        works = self._post([parts[team] for team in self.listeners], incoming)
        return Transfer(outgoing, incoming, works, outgoing.device)

    def _post(self, outgoing: list[Tensor], incoming: list[Tensor]) -> list[dist.Work]:
        moves: list[Any] = [(dist.irecv, *each) for each in zip(incoming, self.peers, strict=True)]
        moves += [(dist.isend, *each) for each in zip(outgoing, self.listeners, strict=True)]
        operations = [
            dist.P2POp(move, tensor, group=self.group, group_peer=team)
            for move, tensor, team in moves
            if tensor.numel()
        ]
        self.bytes_sent += sum(tensor.nbytes for tensor in outgoing)
        return dist.batch_isend_irecv(operations) if operations else []

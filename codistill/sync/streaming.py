"""DiLoCo that sends compressed updates, a fragment at a time, while training goes on."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codistill.comm.compression import Compressor
from codistill.comm.link import Link, Transfer
from codistill.distributed.dtensor import local, part_for, whole
from codistill.distributed.teams import Teams
from codistill.sync.diloco import DiLoCo
from codistill.utils.errors import InputError
from codistill.utils.transfer import send, to_host


class _InFlight(NamedTuple):
    due: int
    """The step after which it is applied, however early it arrives."""
    transfer: Transfer | None
    """Only the leader has one."""


class StreamingDiLoCo(DiLoCo):
    """`DiLoCo` for a very slow link. It is used in the same way, and takes the same arguments.

    The parameters are dealt into fragments, which take turns to send their change. What
    compression leaves out stays in the team's own weights, and so is part of its next change.
    That is error feedback, with no buffer of its own. `load_state_dict` communicates too.

    Args:
        bits: For each value that is sent: 1, 2 or 4.
        density: The share of the values to send, which are the largest of every 1,024.
        fragments: Each is sent every `every` steps, and their turns are spread evenly.
        delay: The steps from sending a fragment to applying it, from 0 to `every`. By default
            it is applied when the next fragment leaves.
    """

    def __init__(
        self,
        model: nn.Module,
        teams: Teams,
        *,
        every: int = 50,
        lr: float = 0.7,
        momentum: float = 0.9,
        init_sync: bool = True,
        bits: Literal[1, 2, 4] = 2,
        density: float = 1.0,
        fragments: int = 1,
        delay: int | None = None,
    ) -> None:
        if bits not in (1, 2, 4) or not 0 < density <= 1:
            raise InputError(f"need bits of 1, 2 or 4 and 0 < density <= 1, not {bits}, {density}")
        if not 1 <= fragments <= every or not 0 <= (delay or 0) <= every:
            raise InputError(
                f"need 1 <= fragments <= every and 0 <= delay <= every, not {fragments}, {delay}"
            )
        super().__init__(model, teams, every=every, lr=lr, momentum=momentum, init_sync=init_sync)
        self._compressor = Compressor(bits, density)
        self._delay = every // fragments if delay is None else delay
        self._link = Link(teams, lambda own, count: [n for n in range(count) if n != own])
        self._fragments: list[list[str]] = [[] for _ in range(min(fragments, len(self._weights)))]
        for name in sorted(self._weights, key=lambda name: -self._weights[name].numel()):
            min(self._fragments, key=self._count).append(name)
        self._in_flight: dict[int, _InFlight] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Call after each optimizer step, also one that a gradient scaler skipped."""
        self._check_once()
        self._steps += 1
        self._apply_those_due()
        for number, names in enumerate(self._fragments):
            if self._steps % self._every == number * self._every // len(self._fragments):
                changes = (whole(self._anchors[n] - self._weights[n]).flatten() for n in names)
                change, leads = torch.cat(list(changes)), self._teams.team_rank == 0
                payload = self._compressor.encode(change) if leads else None
                self._start(number, payload, self._steps + self._delay)
                self.bytes_sent += 0 if payload is None else payload.nbytes * len(self._link.peers)
        self._apply_those_due()

    def state_dict(self) -> dict[str, Tensor]:
        """Of a fragment in flight it holds what we sent, so that saving never waits for the link.

        Save that of each team's first rank. Every rank of the team can load it.
        """
        state = super().state_dict()
        for number, (due, transfer) in self._in_flight.items():
            state[f"outgoing.{number}.due"] = torch.tensor(due)
            if transfer:
                state[f"outgoing.{number}.payload"] = transfer.outgoing
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        for _, transfer in self._in_flight.values():
            if transfer:
                transfer.wait()
        self._in_flight = {}
        for number in range(len(self._fragments)):
            if (due := state.get(f"outgoing.{number}.due")) is not None:
                leads = self._teams.team_rank == 0
                self._start(
                    number, state[f"outgoing.{number}.payload"] if leads else None, int(due)
                )

    def _count(self, names: list[str]) -> int:
        return sum(self._weights[name].numel() for name in names)

    def _start(self, number: int, payload: Tensor | None, due: int) -> None:
        # From the host, Gloo's own thread carries it, and the device's queues stay free.
        transfer = None if payload is None else self._link.start(to_host(payload))
        self._in_flight[number] = _InFlight(due, transfer)

    def _apply_those_due(self) -> None:
        for number in sorted(n for n, (due, _) in self._in_flight.items() if due <= self._steps):
            self._apply(self._fragments[number], self._in_flight.pop(number).transfer)

    def _apply(self, names: list[str], transfer: Transfer | None) -> None:
        teams, count = self._teams, self._count(names)
        device = self._weights[names[0]].device
        if transfer:
            each = transfer.wait()
            each.insert(teams.team, transfer.outgoing)
            payloads = send(torch.stack(each), device)
        else:
            shape = teams.num_teams, self._compressor.size(count)
            payloads = torch.empty(shape, dtype=torch.uint8, device=device)
        if teams.team_size > 1:
            dist.broadcast(payloads, group=teams.team_group, group_src=0)
        mean = torch.zeros(count, device=device)
        for team, payload in enumerate(payloads):  # In one order, so that all get the same bits.
            mean.add_(change := self._compressor.decode(payload, count), alpha=1 / len(payloads))
            if team == teams.team:
                own = change
        sizes = [self._weights[name].numel() for name in names]
        for name, shared, ours in zip(names, mean.split(sizes), own.split(sizes), strict=True):
            anchor = self._anchors[name]
            # The outer step takes the place of what we sent. The rest of our progress is kept.
            move = part_for(anchor, ours.view(anchor.shape)) - local(anchor)
            self._outer_step(name, shared.view(anchor.shape))
            weight = local(self._weights[name]).add_(move.add_(local(anchor)))
            torch.where(weight.isfinite(), weight, local(anchor).to(weight.dtype), out=weight)

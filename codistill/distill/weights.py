"""Targets from weights that the teams of one job swap at fixed steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from codistill.comm import codec
from codistill.comm.link import Link, Transfer
from codistill.distill.config import DistillConfig
from codistill.distill.exchange import Exchange, Heads
from codistill.distill.peers import Peers
from codistill.sync.pull import SwapPull


class _Swap(NamedTuple):
    due: int
    """The step after which it is installed, however early it arrives."""
    transfer: Transfer | None
    """Only the leader has one."""


class WeightSwap(Exchange):
    """A swap leaves every `every` steps and lands `steps_in_flight` later, which may be 0."""

    def __init__(
        self, model: nn.Module, published: nn.Module, peers: Peers, config: DistillConfig
    ) -> None:
        self.published, self.peers, self.config = published, peers, config
        self.format = config.wire_format
        self.link = Link(peers.teams, config.peers_of)
        models = list(peers.models.values())
        self.sync = SwapPull(model, models, config.pull) if config.pull else None
        self.received = False
        self._swap: _Swap | None = None
        # From the host, Gloo's own thread carries a swap, and the device's queues stay free.
        device = torch.device("cpu") if config.steps_in_flight else peers.device
        self._device = device if peers.teams.team_rank == 0 else None

    @property
    def bytes_sent(self) -> int:
        return self.link.bytes_sent

    def predictions(self, step: int, own: Heads, inputs: Any) -> list[Heads]:
        if not self.received and not self._swap:  # No step of this job has ended burn-in.
            self._send(step, mid_step=True)
        ready = self.received and self.config.runs_peers
        return self.peers.predict(inputs, self.link.peers) if ready else []

    def work_ahead(self, step: int, inputs: Any) -> None:
        landing = self._landing(step)
        blocking = self.config.swap_due(step) and not self.config.steps_in_flight
        if self.received and self.config.runs_peers and not landing and not blocking:
            self.peers.work_ahead(inputs, self.link.peers)

    def advance(self, step: int) -> None:
        if swap := self._landing(step):
            self._install(swap, self.sync)
        if step <= self.config.burnin_steps:  # A second burn-in outdates the peers.
            self.received = False
        if self.config.swap_due(step):
            self._send(step)

    def _landing(self, step: int) -> _Swap | None:
        """The swap in flight, if it is due or must make way for the next."""
        swap = self._swap
        return swap if swap and (swap.due <= step or self.config.swap_due(step)) else None

    def _send(self, step: int, mid_step: bool = False) -> None:
        payload = codec.encode(self.published, self.format, self._device)
        self._swap = self._start(payload, step + self.config.steps_in_flight)
        if self._swap.due == step:  # Weights must not move between forward and backward.
            self._install(self._swap, None if mid_step else self.sync)

    def _start(self, payload: Tensor | None, due: int) -> _Swap:
        if payload is None:
            return _Swap(due, None)
        sizes = [codec.encoded_size(self.peers.models[n], self.format) for n in self.link.peers]
        return _Swap(due, self.link.start(payload, sizes))

    def _install(self, swap: _Swap, sync: SwapPull | None) -> None:
        payloads = iter(swap.transfer.wait() if swap.transfer else ())
        peers = self.link.peers
        if sync:
            self.peers.install(peers[0], swap.transfer and swap.transfer.outgoing, self.format)
            sync.sent = [weight.clone() for weight in self.peers.models[peers[0]].parameters()]
        for team in peers:
            self.peers.install(team, next(payloads, None), self.format)
        if sync:
            sync.step()
        self.received, self._swap = True, None

    def state_dict(self) -> dict[str, Tensor]:
        """Of a swap in flight it holds what we sent, so that saving never waits for the link."""
        state = self.peers.state_dict(self.link.peers if self.received else [])
        if self._swap:
            state[f"outgoing.{self.format}.due"] = torch.tensor(self._swap.due)
        if self._swap and self._swap.transfer:
            state[f"outgoing.{self.format}.weights"] = self._swap.transfer.outgoing
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if self._swap and self._swap.transfer:
            self._swap.transfer.wait()
        self.received = self.peers.load_state_dict(state) == self.link.peers
        self._swap, key = None, f"outgoing.{self.format}"
        if f"{key}.due" in state:
            payload = state[f"{key}.weights"].to(self._device) if self._device else None
            counted = self.link.bytes_sent  # The job that first sent it has counted it.
            self._swap = self._start(payload, int(state[f"{key}.due"]))
            self.link.bytes_sent = counted

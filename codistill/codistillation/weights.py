"""Targets from weights that the teams of one job swap at fixed steps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from codistill.codistillation.config import DistillConfig
from codistill.codistillation.exchange import Exchange, Heads
from codistill.codistillation.peers import Peers
from codistill.comm import codec
from codistill.comm.link import Link, Transfer
from codistill.distributed.dtensor import local, part_for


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
        self.model, self.published, self.peers, self.config = model, published, peers, config
        self.format = config.wire_format
        self.link = Link(peers.teams, config.peers_of)
        self.received = False
        self._swap: _Swap | None = None
        # From the host, Gloo's own thread carries a swap, and the device's queues stay free.
        device = torch.device("cpu") if config.steps_in_flight else peers.device
        self._device = device if peers.teams.team_rank == 0 else None

    @property
    def bytes_sent(self) -> int:
        return self.link.bytes_sent

    def settle(self, step: int, own: Callable[[], Heads], inputs: Any) -> bool:
        if not self.received and not self._swap:  # No step of this job has ended burn-in.
            self._send(step, mid_step=True)
        return self.received and self.config.runs_peers

    def predictions(self, step: int, own: Heads, inputs: Any) -> list[Heads]:
        ready = self.settle(step, lambda: own, inputs)
        return self.peers.predict(inputs, self.link.peers) if ready else []

    def work_ahead(self, step: int, inputs: Any) -> None:
        landing = self._landing(step)
        blocking = self.config.swap_due(step) and not self.config.steps_in_flight
        if self.received and self.config.runs_peers and not landing and not blocking:
            self.peers.work_ahead(inputs, self.link.peers)

    def advance(self, step: int) -> None:
        if swap := self._landing(step):
            self._install(swap, self.config.pull)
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
            self._install(self._swap, 0 if mid_step else self.config.pull)

    def _start(self, payload: Tensor | None, due: int) -> _Swap:
        if payload is None:
            return _Swap(due, None)
        sizes = [codec.encoded_size(self.peers.models[n], self.format) for n in self.link.peers]
        return _Swap(due, self.link.start(payload, sizes))

    def _install(self, swap: _Swap, pull: float) -> None:
        payloads = iter(swap.transfer.wait() if swap.transfer else ())
        sent = self._as_decoded(swap) if pull else []
        for team in self.link.peers:
            self.peers.install(team, next(payloads, None), self.format)
            if pull:
                self._pull(sent, self.peers.models[team], pull / len(self.link.peers))
        self.received, self._swap = True, None

    def _as_decoded(self, swap: _Swap) -> list[Tensor]:
        """Our side of the swap, as the peers see it. A peer's model serves to decode it."""
        team = self.link.peers[0]
        self.peers.install(team, swap.transfer and swap.transfer.outgoing, self.format)
        return [weight.clone() for weight in self.peers.models[team].parameters()]

    @torch.no_grad()
    def _pull(self, sent: list[Tensor], peer: nn.Module, share: float) -> None:
        """A run that began with the removed `--swap_pull` goes on moving toward its peers.

        The gap is measured from the weights that we sent, so our progress since then is kept.
        """
        for weight, ours, theirs in zip(
            self.model.parameters(), sent, peer.parameters(), strict=True
        ):
            gap = (theirs - ours).nan_to_num_(0, 0, 0)  # A diverged team pulls no other.
            local(weight.data).add_(part_for(weight, gap), alpha=share)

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

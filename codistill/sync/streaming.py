"""DiLoCo that sends compressed updates, a fragment at a time, while training goes on."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codistill.comm.compression import Compressor
from codistill.comm.link import Link
from codistill.comm.means import AllGather, ReduceScatter
from codistill.distributed.dtensor import local, part_for, whole
from codistill.distributed.teams import Teams
from codistill.errors import InputError
from codistill.ops.transfer import send, to_host
from codistill.sync.base import ParameterSync, Sending
from codistill.sync.diloco import DiLoCo, PlainAveraging

_FRAGMENT_FORMAT = ("bits", "density", "fragments", "reduce_scatter")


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
        reduce_scatter: Among three or more teams, each averages a slice of a fragment and passes
            that on, halfway through the delay. A team's bytes then barely grow with their number.
    """

    def __init__(
        self,
        model: nn.Module,
        teams: Teams,
        *,
        every: int = 50,
        lr: float | Literal["auto"] = "auto",
        momentum: float | Literal["auto"] = "auto",
        init_sync: bool = True,
        bits: Literal[1, 2, 4] = 2,
        density: float = 1.0,
        fragments: int = 1,
        delay: int | None = None,
        reduce_scatter: bool = False,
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
        self._fragments: list[list[str]] = [[] for _ in range(min(fragments, len(self._weights)))]
        for name in sorted(self._weights, key=lambda name: -self._weights[name].numel()):
            min(self._fragments, key=self._count).append(name)
        self._due: dict[int, int] = {}
        """The step after which each fragment in flight is applied, however early it arrives."""
        self._device = next(iter(self._weights.values())).device
        self._link = link = Link(teams, lambda own, count: [n for n in range(count) if n != own])
        self._sliced = reduce_scatter and teams.num_teams > 2
        self._means = {  # Only the leader has any.
            number: ReduceScatter(link, self._compressor, self._device)
            if self._sliced
            else AllGather(link)
            for number in range(len(self._fragments) * (teams.team_rank == 0))
        }

    @torch.no_grad()
    def step(self) -> None:
        """Call after each optimizer step, also one that a gradient scaler skipped."""
        self._check_once()
        self._steps += 1
        sent_before = self._link.bytes_sent
        self._advance()
        for number, names in enumerate(self._fragments):
            if self._steps % self._every == number * self._every // len(self._fragments):
                self._start(number, names)
        self._advance()
        self.bytes_sent += self._link.bytes_sent - sent_before

    def state_dict(self) -> dict[str, Tensor]:
        """Of a fragment in flight it holds what we sent, so that saving never waits for the link.

        Save that of each team's first rank. Every rank of the team can load it.
        """
        state = super().state_dict()
        state |= {f"outgoing.{n}.due": torch.tensor(due) for n, due in self._due.items()}
        for number, mean in self._means.items():
            state |= {f"outgoing.{number}.{key}": t for key, t in mean.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        self._due = {}
        for number in range(len(self._fragments)):
            prefix = f"outgoing.{number}."
            own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
            if "due" in own:
                self._due[number] = int(own["due"])
            if self._means:
                self._means[number].load_state_dict(own)

    def _count(self, names: list[str]) -> int:
        return sum(self._weights[name].numel() for name in names)

    def _start(self, number: int, names: list[str]) -> None:
        change = torch.cat([whole(self._anchors[n] - self._weights[n]).flatten() for n in names])
        self._due[number] = self._steps + self._delay
        if self._means:
            self._means[number].start(to_host(self._compressor.encode(change)))

    def _advance(self) -> None:
        for number, due in sorted(self._due.items()):
            if self._means and due - self._delay // 2 <= self._steps:
                self._means[number].halfway()
            if due <= self._steps:
                del self._due[number]
                self._apply(number)

    def _apply(self, number: int) -> None:
        teams, names = self._teams, self._fragments[number]
        count = self._count(names)
        if self._means:
            payloads = send(self._means[number].finish(), self._device)
        else:
            shape = 2 if self._sliced else teams.num_teams, self._compressor.size(count)
            payloads = torch.empty(shape, dtype=torch.uint8, device=self._device)
        if teams.team_size > 1:
            dist.broadcast(payloads, group=teams.team_group, group_src=0)
        own = self._compressor.decode(payloads[0 if self._sliced else teams.team], count)
        mean = self._compressor.mean(payloads[1:] if self._sliced else payloads, count)
        sizes = [self._weights[name].numel() for name in names]
        for name, shared, ours in zip(names, mean.split(sizes), own.split(sizes), strict=True):
            anchor = self._anchors[name]
            # The outer step takes the place of what we sent. The rest of our progress is kept.
            move = part_for(anchor, ours.view(anchor.shape)) - local(anchor)
            self._outer_step(name, shared.view(anchor.shape))
            weight = local(self._weights[name]).add_(move.add_(local(anchor)))
            torch.where(weight.isfinite(), weight, local(anchor).to(weight.dtype), out=weight)


class StreamingAveraging(PlainAveraging):
    def build(
        self, model: nn.Module, teams: Teams, resumed: Mapping[str, Any], tag: str
    ) -> ParameterSync:
        own = {name: getattr(self.config, name) for name in (*_FRAGMENT_FORMAT, "delay")}
        return StreamingDiLoCo(model, teams, **self._arguments(resumed), **own)

    def traffic(self, parameters: int) -> Iterator[Sending]:
        outer, teams = self.config, self.num_teams
        size = Compressor(outer.bits, outer.density).size(parameters // outer.fragments)  # type: ignore[arg-type]
        copies = (teams - 1) * (2 / teams if outer.reduce_scatter else 1)
        delay = outer.every // outer.fragments if outer.delay is None else outer.delay
        for number in range(outer.fragments):
            yield Sending(
                number * outer.every // outer.fragments, outer.every, size * copies, delay
            )

    def working_bytes(self, parameters: int, largest: int) -> float:
        return 5 * 4 * parameters / self.config.fragments

    def outdated(self, resumed: Mapping[str, Any], regrouped: bool) -> list[str]:
        """Nothing is lost with a fragment in flight, since it is still in the team's weights."""
        same = (resumed.get(f"diloco_{k}") == getattr(self.config, k) for k in _FRAGMENT_FORMAT)
        return [] if all(same) and not regrouped else [f"{self.prefix}.outgoing."]

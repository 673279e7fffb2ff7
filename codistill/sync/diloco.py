"""DiLoCo (Douillard et al., 2023): teams train apart, then step along their mean change."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codistill.distributed.collectives import stack_from_ranks
from codistill.distributed.dtensor import fill, local, part_for, whole
from codistill.distributed.teams import Teams, check_unmerged, unwrap
from codistill.errors import InputError
from codistill.models.digest import digest
from codistill.sync.base import Averaging, ParameterSync, Sending
from codistill.sync.config import DiLoCoConfig

BUCKET_ELEMENTS = 1 << 24  # Of a sharded model, a rank holds about this much whole.


class DiLoCo(ParameterSync):
    """Rewrites the parameters every `every` steps. Buffers and the inner optimizer are left.

        outer = codistill.DiLoCo(model, teams, every=50)
        ...
        optimizer.step()
        outer.step()

    Beside a `Codistiller`, call that one's `step` first, so that peers are swapped while they
    still differ. Making this object and `step` communicate: every rank must do both.

    Args:
        model: This team's replica, already on its device.
        teams: From `split`.
        every: Inner steps between outer ones.
        lr, momentum: Of the outer optimizer, which is SGD with Nesterov momentum. By default
            they suit the number of teams.
        init_sync: Start every team from team 0's parameters, which are sent only if the teams'
            differ. Pass False when resuming.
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
    ) -> None:
        lr, momentum = DiLoCoConfig(lr=lr, momentum=momentum).outer_settings(teams.num_teams)
        if every < 1 or not lr > 0 or not 0 <= momentum < 1:
            raise InputError(
                f"need every >= 1, lr > 0 and 0 <= momentum < 1, not {every}, {lr}, {momentum}"
            )
        self._teams, self._every, self._lr, self._momentum = teams, every, lr, momentum
        named = unwrap(model, teams).named_parameters()
        self._weights = {name: weight for name, weight in named if weight.requires_grad}
        self._check_once = cache(partial(check_unmerged, model, teams))
        self._steps = 0
        if init_sync and self._teams_differ():
            with torch.no_grad():
                for name, values in self._across_teams(self._weights.__getitem__, self._first):
                    fill(self._weights[name], values)
        self._anchors = {
            n: w.detach().to(torch.float32, copy=True) for n, w in self._weights.items()
        }
        self._velocities = {name: torch.zeros_like(w) for name, w in self._anchors.items()}

    @torch.no_grad()
    def step(self) -> None:
        """Call after each optimizer step, also one that a gradient scaler skipped."""
        self._check_once()
        self._steps += 1
        if self._steps % self._every:
            return
        for name, mean in self._across_teams(self._change, partial(self._mean, self._diverged())):
            self._outer_step(name, mean)
            local(self._weights[name]).copy_(local(self._anchors[name]))

    def state_dict(self) -> dict[str, Tensor]:
        """The step count, and the outer parameters and momentum. They are alike in every team."""
        return {"steps": torch.tensor(self._steps)} | self._tensors()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._steps = int(state["steps"])
        for name, tensor in self._tensors().items():
            fill(tensor, state[name])

    def _outer_step(self, name: str, mean: Tensor) -> None:
        anchor, velocity = local(self._anchors[name]), local(self._velocities[name])
        mean = part_for(self._anchors[name], mean)
        velocity.mul_(self._momentum).add_(mean)
        anchor.sub_(mean.add_(velocity, alpha=self._momentum), alpha=self._lr)

    def _tensors(self) -> dict[str, Tensor]:
        kinds = {"anchor": self._anchors, "velocity": self._velocities}
        return {f"{kind}.{name}": t for kind in kinds for name, t in kinds[kind].items()}

    def _change(self, name: str) -> Tensor:
        return self._anchors[name] - self._weights[name]

    def _diverged(self) -> Tensor:
        """Whether any of the team's weights is not finite."""
        sums = [local(weight).sum(dtype=torch.float32) for weight in self._weights.values()]
        total = torch.stack(sums).sum()
        if self._teams.team_size > 1:
            dist.all_reduce(total, group=self._teams.team_group)
        return ~total.isfinite()

    def _teams_differ(self) -> bool:
        """Each rank compares a digest of its own parts with the same rank's in the other teams."""
        teams, parts = self._teams, (local(weight) for weight in self._weights.values())
        own = torch.tensor(list(bytes.fromhex(digest(parts))), dtype=torch.uint8)
        self.bytes_sent += own.nbytes * (teams.num_teams - 1)
        differences = (stack_from_ranks(own, teams.peer_group) != own).sum()
        dist.all_reduce(differences, group=teams.team_group)
        return bool(differences)

    def _across_teams(
        self, value_of: Callable[[str], Tensor], combine: Callable[[Tensor], None]
    ) -> Iterator[tuple[str, Tensor]]:
        """Leaders `combine` them and pass them on, so that each value crosses the link once."""
        teams = self._teams
        for bucket in self._buckets():
            flat = torch.cat([whole(value_of(name)).reshape(-1).float() for name in bucket])
            if teams.team_rank == 0:
                combine(flat)
            if teams.team_size > 1:
                dist.broadcast(flat, group=teams.team_group, group_src=0)
            parts = flat.split([self._weights[name].numel() for name in bucket])
            for name, part in zip(bucket, parts, strict=True):
                yield name, part.view(self._weights[name].shape)

    def _buckets(self) -> Iterator[list[str]]:
        bucket, size = [], 0
        for name, weight in self._weights.items():
            bucket.append(name)
            if (size := size + weight.numel()) >= BUCKET_ELEMENTS:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket

    def _first(self, flat: Tensor) -> None:
        dist.broadcast(flat, group=self._teams.peer_group, group_src=0)
        self.bytes_sent += flat.nbytes * (self._teams.num_teams - 1) * (self._teams.team == 0)

    def _mean(self, diverged: Tensor, flat: Tensor) -> None:
        count = self._teams.num_teams
        flat.masked_fill_(diverged, 0)  # Such a team adds nothing.
        dist.all_reduce(flat.div_(count), group=self._teams.peer_group)
        self.bytes_sent += flat.nbytes * 2 * (count - 1) // count  # as in a ring


class PlainAveraging(Averaging):
    def build(
        self, model: nn.Module, teams: Teams, resumed: Mapping[str, Any], tag: str
    ) -> ParameterSync:
        return DiLoCo(model, teams, **self._arguments(resumed))

    def describe(self) -> str:
        return self.config.describe(self.num_teams)

    def traffic(self, parameters: int) -> Iterator[Sending]:
        every = self.config.every
        yield Sending(every, every, all_reduce_bytes(parameters, self.num_teams))

    def working_bytes(self, parameters: int, largest: int) -> float:
        return 3 * 4 * min(parameters, BUCKET_ELEMENTS + largest)

    def _arguments(self, resumed: Mapping[str, Any]) -> dict[str, Any]:
        outer = self.config
        averaged_here = resumed.get("diloco_steps") and resumed.get("team_index") is None
        rates = {"lr": outer.lr, "momentum": outer.momentum}
        return {"every": outer.every, "init_sync": not averaged_here, **rates}


def all_reduce_bytes(parameters: int, sides: int) -> float:
    """What each side sends in a ring all-reduce in fp32."""
    return 4 * parameters * 2 * (sides - 1) / sides

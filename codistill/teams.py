"""Which rank is in which team, and the process groups that join them."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from codistill.errors import InputError


@dataclass(frozen=True)
class Teams:
    """This rank's place among the teams. Made by `split`."""

    num_teams: int
    team: int
    """Which team this rank is in."""
    team_size: int
    team_rank: int
    """This rank's position within its team."""
    dp_group: ProcessGroup
    """The ranks of this team. Give it to DDP, whose default would merge the teams."""
    peer_group: ProcessGroup
    """The rank at this position in every team, in team order."""

    @property
    def leader(self) -> int:
        """The global rank of this team's first member."""
        return self.team * self.team_size


def ranks_per_team(world_size: int, num_teams: int) -> int:
    if num_teams < 1:
        raise InputError(f"num_teams must be at least 1, not {num_teams}")
    size, left_over = divmod(world_size, num_teams)
    if left_over:
        fits = " or ".join(str(n * num_teams) for n in (size, size + 1) if n)
        raise InputError(
            f"{world_size} rank(s) do not divide into {num_teams} teams; "
            f"start {fits} ranks, or change --num_teams"
        )
    return size


def split(num_teams: int, *, timeout: timedelta | None = None) -> Teams:
    """Divide the world into equal teams of consecutive ranks. Every rank must call this.

    torchrun numbers ranks node by node, so teams follow node boundaries wherever the counts
    allow. `timeout` limits each collective in the new groups, which do not inherit the world's.
    Starts the default process group from torchrun's environment if there is none yet.
    """
    if not dist.is_initialized():
        dist.init_process_group(backend(), timeout=timeout)
    world_size = dist.get_world_size()
    size = ranks_per_team(world_size, num_teams)
    team, team_rank = divmod(dist.get_rank(), size)
    kind = None if "gloo" in dist.get_backend_config() else backend()

    def mine(groups: list[range]) -> ProcessGroup:
        members = [list(ranks) for ranks in groups]
        return dist.new_subgroups_by_enumeration(members, timeout=timeout, backend=kind)[0]

    return Teams(
        num_teams=num_teams,
        team=team,
        team_size=size,
        team_rank=team_rank,
        dp_group=mine([range(first, first + size) for first in range(0, world_size, size)]),
        peer_group=mine([range(position, world_size, size) for position in range(size)]),
    )


def accelerator() -> torch.device:
    """The kind of device to train on: the CPU, unless an accelerator has collectives."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if device is None or device.type == "mps" else device


def backend() -> str:
    """The accelerator's backend, with Gloo beside it so that host values need no device sync."""
    kind = accelerator().type
    native = dist.get_default_backend_for_device(kind)
    return native if kind == "cpu" else f"cpu:gloo,{kind}:{native}"

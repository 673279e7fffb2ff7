"""Which rank is in which team, and the process groups that join them."""

import gc
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.constants import default_pg_timeout
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from codistill.distributed.config import ranks_per_team
from codistill.distributed.environment import launched
from codistill.distributed.network import choose_gloo_interface
from codistill.errors import InputError

_GROUP_LABEL = "codistill"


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
    """The ranks of this team that hold the same shard, which without sharding is all of them.

    Give it to DDP, whose default would merge the teams.
    """
    peer_group: ProcessGroup
    """The rank at this position in every team, in team order."""
    tp_group: ProcessGroup | None = None
    """The consecutive ranks that share one model between them, if it is sharded."""
    _team_group: ProcessGroup | None = None

    @property
    def team_group(self) -> ProcessGroup:
        """All the ranks of this team."""
        return self._team_group or self.dp_group

    @property
    def leader(self) -> int:
        """The global rank of this team's first member."""
        return self.team * self.team_size


def split(
    num_teams: int, *, timeout: timedelta | None = None, tensor_parallel_size: int = 1
) -> Teams:
    """Divide the world into equal teams of consecutive ranks. Every rank must call this.

    torchrun numbers ranks node by node, so teams follow node boundaries wherever the counts
    allow. `timeout` limits each collective in the new groups, which do not inherit the world's.
    Starts the default process group from torchrun's environment if there is none yet. With no
    launcher, as in a notebook, the world is this process alone, which is enough for `split(1)`.
    """
    if not dist.is_initialized() and launched() is None:
        if (needed := num_teams * tensor_parallel_size) != 1:
            raise InputError(
                f"split({num_teams}) needs a launcher, since this is the only process; start the "
                f"program with torchrun --nproc-per-node {max(1, needed)}, or call split(1)"
            )
        alone = dist.HashStore()
        dist.init_process_group(backend(), store=alone, rank=0, world_size=1, timeout=timeout)
    elif not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout or default_pg_timeout))
        store = dist.PrefixStore("default_pg", store)
        choose_gloo_interface(store, os.environ["MASTER_ADDR"], rank, size)
        dist.init_process_group(backend(), store=store, rank=rank, world_size=size, timeout=timeout)
    elif getattr(dist.group.WORLD, "group_desc", None) == _GROUP_LABEL:
        raise InputError("the default group is now one team; call split once, before attach")
    teams = split_first(dist.get_world_size(), num_teams, tensor_parallel_size, timeout)
    assert teams is not None
    return teams


def split_first(ranks: int, num_teams: int, shards: int, timeout: timedelta | None) -> Teams | None:
    """`split` for the world's first `ranks`. The others must call it too, and get None."""
    size = ranks_per_team(ranks, num_teams, shards)
    mine = partial(_own_group, timeout=timeout)

    def stretches(length: int) -> list[range]:
        return [range(first, first + length) for first in range(0, ranks, length)]

    peer_group = mine([range(position, ranks, size) for position in range(size)])
    dp_group = team_group = mine(stretches(size))
    tp_group = None
    if shards > 1:
        tp_group = mine(stretches(shards))
        dp_group = mine([team[n::shards] for team in stretches(size) for n in range(shards)])
    team, team_rank = divmod(dist.get_rank(), size)
    if team >= num_teams:
        return None
    return Teams(num_teams, team, size, team_rank, dp_group, peer_group, tp_group, team_group)


def split_rest(first: int, shards: int, timeout: timedelta | None) -> ProcessGroup | None:
    """Make tensor-parallel groups of the ranks from `first` on. Every rank must call this."""
    groups = [range(rank, rank + shards) for rank in range(first, dist.get_world_size(), shards)]
    return _own_group(groups, timeout) if groups and shards > 1 else None


def _own_group(groups: list[range], timeout: timedelta | None) -> ProcessGroup:
    kind = None if "gloo" in dist.get_backend_config() else backend()
    return dist.new_subgroups_by_enumeration(
        [list(group) for group in groups], timeout=timeout, backend=kind, group_desc=_GROUP_LABEL
    )[0]


def unwrap(model: nn.Module, teams: Teams) -> nn.Module:
    """The module inside any wrappers, which must keep to one team."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, DistributedDataParallel):
        return model
    if model.process_group.size() > teams.team_size:
        raise InputError(
            "the model's DDP wrapper spans several teams, which merges them into one; "
            "pass process_group=teams.dp_group to it"
        )
    return model.module


def check_unmerged(model: nn.Module, teams: Teams) -> None:
    """Refuse a model that a framework has since wrapped, out of our sight, for the whole world."""
    if teams.num_teams == 1:
        return
    weights = set(model.parameters())
    wrappers = (each for each in gc.get_objects() if DistributedDataParallel in type(each).__mro__)
    sizes = [each.process_group.size() for each in wrappers if weights & set(each.parameters())]
    sizes += [weight.device_mesh.size() for weight in weights if isinstance(weight, DTensor)]
    if max(sizes, default=0) > teams.team_size:
        raise InputError(
            "the model is in a DDP or FSDP wrapper that spans several teams, which merges them "
            "into one. transformers' Trainer, Accelerate and Lightning make such a wrapper "
            "themselves; it must be given process_group=teams.dp_group. For the Trainer, call "
            "codistill.attach"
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

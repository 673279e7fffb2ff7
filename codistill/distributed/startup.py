"""Start-up work divided among the ranks. These run on the host, and span the whole job."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

Item = TypeVar("Item")
Result = TypeVar("Result")


class Share(Protocol):
    def __call__(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`work` applied to each item, in order."""


def alone(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [work(item) for item in items]


def among_ranks(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Each rank does some of the items, and all get every result."""
    ranks = dist.get_world_size()
    parts = gather(alone(work, items[dist.get_rank() :: ranks]))
    return [parts[index % ranks][index // ranks] for index in range(len(items))]


def once(share: Share, work: Callable[[], Result]) -> Result:
    """Only the first rank does the work, so that all have the same result."""
    return share(lambda _: work(), [None])[0]


def gather(value: Result) -> list[Result]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=dist.group.WORLD)
    return values


def barrier() -> None:
    dist.all_reduce(torch.zeros(1), group=dist.group.WORLD)

"""The options of a job's ranks."""

from dataclasses import dataclass
from typing import Literal

from codistill.errors import InputError
from codistill.options.fields import Condition, free


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """Ranks and sharding"""

    num_ranks: int | None = free(
        "the processes to start without torchrun (default: the fewest that will do)",
        None,
        least=1,
        most=1 << 20,
        common=True,
    )
    tensor_parallel_size: int = free(
        "split each model over this many ranks", 1, least=1, most=1 << 12
    )
    tensor_parallel: Literal["vocabulary", "all"] = free(
        "what to split: all adds the attention heads and the feed-forward columns",
        "vocabulary",
        when=Condition(
            lambda o: o.tensor_parallel_size > 1, "with a --tensor_parallel_size above 1"
        ),
    )
    fsdp: bool = free("shard the parameters and the optimizer's state over each team", False)
    timeout: float = free("seconds that a rank may wait for anything", 900.0, above=0, most=10**9)

    @property
    def layer_shards(self) -> int:
        """How many consecutive ranks split each layer between them, and so share one batch."""
        return self.tensor_parallel_size if self.tensor_parallel == "all" else 1


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """Speed and memory"""

    checkpoint_activations: bool = free("recompute each layer in the backward pass", False)
    compile: bool | None = free(
        "on a GPU, use fused kernels and replay each step as CUDA graphs "
        "(default: only compile the layers)",
        None,
    )
    tf32: bool = free("let a GPU use TF32 for fp32 products", False)
    deterministic: bool = free("on a GPU, use only kernels that repeat their results", False)


def ranks_per_team(world_size: int, num_teams: int, tensor_parallel_size: int = 1) -> int:
    if min(num_teams, tensor_parallel_size) < 1:
        raise InputError(
            "num_teams and tensor_parallel_size must be at least 1, "
            f"not {num_teams} and {tensor_parallel_size}"
        )
    unit = num_teams * tensor_parallel_size
    if world_size % unit or world_size < 1:
        below = max(0, world_size) // unit
        fits = " or ".join(str(n * unit) for n in (below, below + 1) if n)
        sharded = f" with --tensor_parallel_size {tensor_parallel_size}" * (unit > num_teams)
        raise InputError(
            f"{world_size} rank(s) do not divide into {num_teams} teams{sharded}; "
            f"start {fits} ranks, or change --num_teams"
        )
    return world_size // num_teams

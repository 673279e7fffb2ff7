"""What the launcher, if there was one, says of this process."""

import os
import socket
from typing import NamedTuple

from codistill.errors import InputError


class _Variables(NamedTuple):
    rank: str
    world_size: str
    local_rank: str
    job: tuple[str, ...] = ()
    """Only those that every node has alike. Slurm's are not, under another launcher."""


_LAUNCHERS = {
    "torchrun": _Variables("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "Open MPI": _Variables(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        ("PMIX_NAMESPACE",),
    ),
    "MPICH": _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # In a batch script, only `srun` sets the step's task count.
    "srun": _Variables(
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
}


class Launched(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    node: str
    job: str
    """Tells this job from others, as far as the launcher allows."""


def launched() -> Launched | None:
    """None for a process that was started by hand, or as the only task of `srun` or `mpiexec`."""
    env = os.environ
    found = [each for each in _LAUNCHERS.values() if each.rank in env and each.world_size in env]
    if not found:
        return None
    names = found[0]
    rank, size = env[names.rank], env[names.world_size]
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise InputError(
            f"the environment has {names.rank}={rank} and {names.world_size}={size}, "
            "which name no rank of a job; correct them, or unset them"
        )
    if names != _LAUNCHERS["torchrun"] and int(size) == 1:
        return None
    # `srun --mpi=pmi2` sets MPICH's rank and size too, but only its own local rank.
    agreeing = (each for each in found if (env[each.rank], env[each.world_size]) == (rank, size))
    names = next((each for each in agreeing if each.local_rank in env), names)
    node = socket.gethostname()
    if "GROUP_RANK" in env:  # torchrun's number for the node
        node = f"{node}/{env['GROUP_RANK']}"
    job = "-".join(env[name] for name in names.job if name in env)
    return Launched(int(rank), int(size), int(env.get(names.local_rank, rank)), node, job)

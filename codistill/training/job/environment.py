"""What the launcher, if there was one, says of this process."""

import os
import socket
from typing import NamedTuple

# Each launcher's names for the rank and the number of ranks. In a Slurm batch script, only
# `srun` sets the step's task count.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}
_JOB_NAMES = ("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")


class Launched(NamedTuple):
    rank: int
    world_size: int
    node: str
    job: str
    """Tells this job from others, as far as the launcher allows."""


def launched() -> Launched | None:
    """None for a process that was started by hand, or as the only task of `srun` or `mpiexec`."""
    env = os.environ
    for launcher, (rank, size) in _LAUNCHERS.items():
        if rank in env and size in env and (launcher == "torchrun" or int(env[size]) > 1):
            node = socket.gethostname()
            if "GROUP_RANK" in env:  # torchrun's number for the node
                node = f"{node}/{env['GROUP_RANK']}"
            job = "-".join(env[name] for name in _JOB_NAMES if name in env)
            return Launched(int(env[rank]), int(env[size]), node, job)
    return None

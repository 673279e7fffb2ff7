"""Refusing a job that cannot fit. Linux would grant the memory, and kill the job later."""

import psutil
import torch

from codistill.errors import MEMORY_REMEDY, InputError
from codistill.models.build import parameter_count
from codistill.spec.run import RunSpec

_PROCESS_BYTES = 100 << 20  # Less than any process that has imported torch.
_BYTES_PER_PARAMETER = 16  # An fp32 weight, its gradient and two moments.


def check_memory(spec: RunSpec, device: torch.device, local_ranks: int = 1) -> None:
    """These are lower bounds, so a job that passes may still run out."""
    config = spec.config
    count = min(parameter_count(spec.models.configs[team]) for team in config.job_teams)
    shards = spec.team_size if config.parallel.fsdp else config.parallel.tensor_parallel_size
    state = _BYTES_PER_PARAMETER * count // shards
    on_host = state if device.type == "cpu" else 0
    if config.parallel.layer_shards == 1 and not config.checkpoint.skip_checkpoint:
        on_host = max(on_host, 4 * count)  # A team's first rank holds a whole snapshot there.
    host = psutil.virtual_memory().total + psutil.swap_memory().total
    needs = {"this machine": (max(on_host, local_ranks * _PROCESS_BYTES), host)}
    if device.type == "cuda":
        needs["its GPU"] = state, torch.cuda.get_device_properties(device).total_memory
    for place, (needed, total) in needs.items():
        if needed > total:
            raise InputError(
                f"{local_ranks:,} rank(s) with {count / 1e6:,.1f}M parameters need over "
                f"{needed / 2**30:,.0f} GiB, but {place} has {total / 2**30:,.0f}; {MEMORY_REMEDY}"
            )

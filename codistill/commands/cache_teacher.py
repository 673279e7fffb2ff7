"""Store a teacher's predictions for every training row. The same command again resumes.

Under torchrun, srun or mpiexec, the processes share the work.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from codistill.commands.model_choice import ModelChoice
from codistill.data.shards import shards_vocabulary
from codistill.flags import parse
from codistill.host import limit_kernel_caches, reuse_freed_memory
from codistill.teams import accelerator
from codistill.training.job.environment import launched
from codistill.training.teacher.caching import CacheOptions, fill_cache


@dataclass(frozen=True, kw_only=True)
class CacheTeacherOptions(CacheOptions, ModelChoice):
    pass


def run(argv: Sequence[str]) -> None:
    options = parse(CacheTeacherOptions, argv, "codistill cache-teacher", __doc__)
    rank, ranks = me[:2] if (me := launched()) else (0, 1)
    device = accelerator()
    if device.type == "cpu":
        reuse_freed_memory()
        limit_kernel_caches()
    else:
        index = (me.local_rank if me else 0) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
    saved = options.open(shards_vocabulary(options.input_file))
    cache = fill_cache(saved, options, device, rank, ranks)
    share = f"rank {rank}'s share of " * (ranks > 1)
    print(f"cached {share}{sum(rows for rows, *_ in cache.shards):,} rows in {cache.folder}")

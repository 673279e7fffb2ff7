"""Store a teacher's predictions for every training row. The same command again resumes.

Under torchrun, srun or mpiexec, the processes share the work.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from codistill.cli.model_choice import ModelChoice
from codistill.errors import no_effect
from codistill.options.flags import parse
from codistill.teacher.config import CacheConfig


@dataclass(frozen=True, kw_only=True)
class Config(CacheConfig, ModelChoice):
    pass


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "cache-teacher", __doc__)
    if config.store_as and config.top_k:
        no_effect("store_as", "--top_k stores no hidden states")
    import torch

    from codistill.distributed.config import RuntimeConfig
    from codistill.distributed.environment import launched
    from codistill.distributed.runtime import configure_runtime
    from codistill.distributed.teams import accelerator
    from codistill.spec.teacher import describe_teacher, has_fingerprint
    from codistill.teacher.cache import cached_fingerprint
    from codistill.teacher.caching import cache_folder, fill_cache

    rank, ranks, local_rank = me[:3] if (me := launched()) else (0, 1, 0)
    configure_runtime(RuntimeConfig(), device := accelerator())
    if device.type != "cpu":
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    begun = cached_fingerprint(cache_folder(config))
    saved = config.open(config.input_file, prefer=has_fingerprint(begun))
    model, teacher = saved.model(needs_head=False), describe_teacher(saved)
    cache = fill_cache(model, teacher, config, device, rank, ranks)
    share = f"rank {rank}'s share of " * (ranks > 1)
    print(f"cached {share}{sum(rows for rows, *_ in cache.shards):,} rows in {cache.folder}")

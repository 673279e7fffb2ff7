"""From a config to running ranks: this process as one of them, or new ones on this machine."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from codistill.checkpoint.snapshot import RUN_FILES
from codistill.config import TrainConfig
from codistill.distributed.environment import launched
from codistill.distributed.launch import launch_locally
from codistill.distributed.teams import accelerator
from codistill.storage.copies import local_copy, named_as
from codistill.trainer.cost.forecast import forecast
from codistill.trainer.describe import describe
from codistill.trainer.memory import check_memory
from codistill.trainer.run import run_rank
from codistill.trainer.spec import build_run_spec
from codistill.trainer.text import with_prepared_text
from codistill.utils.errors import logger
from codistill.utils.options import replace


def launch(config: TrainConfig, argv: Sequence[str], notes: Sequence[str] = ()) -> None:
    """`argv` gives `config`, for any new ranks to parse. Only one process prints the `notes`."""
    me, ranks, device = launched(), config.parallel.num_ranks or 1, accelerator()
    first = me.rank == 0 if me else config.dry_run or ranks == 1
    config.storage.apply()
    for note in notes if first else ():
        logger.warning(note)
    if config.dry_run:
        output = config.checkpoint.output
        run = local_copy(output, RUN_FILES)  # A job may be using the working folder.
        with TemporaryDirectory() as scratch, named_as(output, run):
            config = with_prepared_text(replace(config, output_dir=run), Path(scratch))
            spec = build_run_spec(config, ranks, device)
            if first:
                print(describe(spec, device.type).replace(str(run), str(output)), flush=True)
                local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if me else ranks
                for heading, text in forecast(spec, device, local_ranks):
                    print(f"{heading:13} {text}", flush=True)
        return
    if not me and device.type != "cpu" and ranks < (gpus := torch.accelerator.device_count()):
        logger.warning(f"using {ranks} of this machine's {gpus} GPUs; pass --num_ranks {gpus}")
    if me or ranks == 1:
        run_rank(config)
        return
    if not config.checkpoint.url:  # Refuse bad input once, and not on every rank.
        check_memory(build_run_spec(with_prepared_text(config), ranks, device), device, ranks)
    launch_locally(argv, ranks)

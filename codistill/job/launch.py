"""From a config to running ranks: this process as one of them, or new ones on this machine."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from codistill.checkpoint.snapshot import RUN_FILES
from codistill.config import TrainConfig
from codistill.distributed.environment import launched
from codistill.distributed.launch import launch_locally
from codistill.distributed.teams import accelerator
from codistill.errors import InputError, logger
from codistill.job.describe import describe
from codistill.job.print_config import as_toml
from codistill.job.rank import run_rank
from codistill.job.text import with_prepared_text
from codistill.job.text_sample import with_sampled_text
from codistill.options.fields import replace
from codistill.plan.footprint import Machine
from codistill.plan.forecast import check_memory, forecast
from codistill.plan.micro_batch import with_micro_batch
from codistill.spec.run import build_run_spec
from codistill.storage.copies import local_copy, named_as


def launch(config: TrainConfig, argv: Sequence[str], notes: Sequence[str] = ()) -> None:
    """`argv` is the command of `config`, for new ranks. Only one process prints the `notes`."""
    me, ranks, device = launched(), config.parallel.num_ranks or 1, accelerator()
    if me and me.world_size != ranks:
        raise InputError(f"--num_ranks is {ranks}, but the launcher started {me.world_size}")
    only_looks = config.dry_run or config.print_config
    first = me.rank == 0 if me else only_looks or ranks == 1
    for note in notes if first else ():
        logger.warning(note)
    if only_looks:
        _look(config, ranks, torch.device("meta") if config.card else device, first)
        return
    if not me and device.type != "cpu" and ranks < (gpus := torch.accelerator.device_count()):
        logger.warning(f"using {ranks} of this machine's {gpus} GPUs; pass --num_ranks {gpus}")
    if me or ranks == 1:
        run_rank(config)
        return
    if not config.checkpoint.url:  # Refuse bad input once, and not on every rank.
        check_memory(build_run_spec(with_prepared_text(config), ranks, device), device, ranks)
    launch_locally(argv, ranks)


def _look(config: TrainConfig, ranks: int, device: torch.device, prints: bool) -> None:
    """Work the job out for `--dry_run` or `--print_config`, and leave its output as it is."""
    output = config.checkpoint.output
    run = local_copy(output, RUN_FILES)  # A job may be using the working folder.
    with TemporaryDirectory() as scratch, named_as(output, run):
        prepared, scales = replace(config, output_dir=run), list[float]()
        if not config.print_config:  # Its values must be exact, since they may become a recipe.
            prepared, scales = with_sampled_text(prepared, Path(scratch))
        with redirect_stdout(sys.stderr if config.print_config else sys.stdout):
            prepared = with_prepared_text(prepared, Path(scratch))
        spec = build_run_spec(prepared, ranks, device, scales=scales)
        spec = with_micro_batch(spec, Machine.of(config, device))
        if not prints:
            return
        if config.print_config:
            for note in spec.notes:
                logger.warning(note)
            print(
                as_toml(replace(spec.config, output_dir=output, input_file=config.data.input_file))
            )
            return
        place = config.card.name if config.card else device.type
        print(describe(spec, place).replace(str(run), str(output)), flush=True)
        for heading, text in forecast(spec, device):
            print(f"{heading:13} {text}", flush=True)

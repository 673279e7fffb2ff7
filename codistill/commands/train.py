"""Pretrain BERT, as one team or as several that codistil. The same command again resumes."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from codistill.errors import InputError, notice
from codistill.flags import overridden, parse
from codistill.recipes import expand_recipe
from codistill.teams import accelerator
from codistill.training.describe import describe
from codistill.training.dialects import translate
from codistill.training.job.environment import launched
from codistill.training.job.launch import launch_locally
from codistill.training.memory import check_memory
from codistill.training.options import TrainOptions
from codistill.training.plan import make_plan
from codistill.training.run import run_rank


def parse_options(argv: Sequence[str], report: Callable[[str], None] = notice) -> TrainOptions:
    """`num_ranks` comes back filled in, since an older trainer's batch may depend on it."""
    said, me = translate(argv), launched()
    flags = expand_recipe(said.flags, TrainOptions, {None: True, "phase2": "--phase2" in argv})
    options = parse(TrainOptions, said.defaults + flags, "codistill train", __doc__)
    ranks = me.world_size if me else options.num_ranks or options.fewest_ranks
    if options.num_ranks not in (None, ranks):
        raise InputError(f"--num_ranks is {options.num_ranks}, but the launcher started {ranks}")
    options = said.adjust(dataclasses.replace(options, num_ranks=ranks), ranks)
    for note in said.notes:
        report(note)
    continues = options.init_checkpoint or options.init_teacher_layers or options.resume_from
    has_rate = any(flag.startswith("--learning_rate") for flag in said.defaults + flags)
    if not (continues or has_rate or options.phase2):
        report(
            f"the default --learning_rate of {options.learning_rate:g} barely trains a model from "
            "scratch; give a rate, or --recipe corpus for a small model and --recipe pretrain "
            "for BERT-base"
        )
    return options


def run(argv: Sequence[str]) -> None:
    notes = overridden(argv)
    options, me = parse_options(argv, notes.append), launched()
    ranks = options.num_ranks or 1
    if me.rank == 0 if me else options.dry_run or ranks == 1:
        for note in notes:
            notice(note)
    if not me and not options.dry_run and ranks < (gpus := _gpu_count()):
        notice(f"using {ranks} of this machine's {gpus} GPUs; pass --num_ranks {gpus} for all")
    if options.dry_run:
        plan = make_plan(options, ranks, accelerator())
        if me is None or me.rank == 0:
            print(describe(plan, accelerator().type))
    elif me or ranks == 1:
        run_rank(options)
    else:
        plan = make_plan(options, ranks, accelerator())  # Refuse once, and not on every rank.
        check_memory(plan, accelerator(), ranks)
        launch_locally(argv, ranks)


def _gpu_count() -> int:
    return 0 if accelerator().type == "cpu" else torch.accelerator.device_count()

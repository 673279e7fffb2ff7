"""Pretrain BERT, as one team or as several that codistil. The same command again resumes."""

from collections.abc import Sequence

from codistill.errors import InputError
from codistill.flags import parse
from codistill.recipes import expand_recipe
from codistill.teams import accelerator
from codistill.training.describe import describe
from codistill.training.job.environment import launched
from codistill.training.job.launch import launch_locally
from codistill.training.options import TrainOptions
from codistill.training.plan import make_plan
from codistill.training.run import run_rank


def parse_options(argv: Sequence[str]) -> TrainOptions:
    flags = expand_recipe(argv, TrainOptions, {None: True, "phase2": "--phase2" in argv})
    return parse(TrainOptions, flags, "codistill train", __doc__)


def run(argv: Sequence[str]) -> None:
    options, me = parse_options(argv), launched()
    ranks = me.world_size if me else options.num_ranks or options.fewest_ranks
    if options.num_ranks not in (None, ranks):
        raise InputError(f"--num_ranks is {options.num_ranks}, but the launcher started {ranks}")
    if options.dry_run:
        plan = make_plan(options, ranks, accelerator())
        if me is None or me.rank == 0:
            print(describe(plan, accelerator().type))
    elif me or ranks == 1:
        run_rank(options)
    else:
        make_plan(options, ranks, accelerator())  # Refuse bad input once, not on every rank.
        launch_locally(argv, ranks)

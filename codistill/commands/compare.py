"""Train a recipe by several methods and from several seeds, on this machine, and tabulate them.

Any other flag is `codistill train`'s, and applies to every run. The same command again goes on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.commands.train import parse_options
from codistill.comparison.methods import BASELINES, MODES, choose_methods
from codistill.comparison.results import RECORD, Comparison, markdown
from codistill.comparison.runs import compare
from codistill.errors import InputError
from codistill.flags import SEED_LIMITS, option, parse_known
from codistill.recipes import read_variants
from codistill.training.job.environment import launched
from codistill.training.options import TrainOptions


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    output_dir: Path = option("for the runs and comparison.json")
    methods: tuple[str, ...] = option(
        f"of {', '.join(BASELINES + MODES)}, and the recipe's [compare.NAME] tables "
        "(default: the first three, the recipe's own mode, and its tables)",
        (),
    )
    seeds: tuple[int, ...] = option("one run of each method from each", (1, 2, 3), **SEED_LIMITS)
    num_ranks: int | None = option(
        "for all the teams together (default: one each)", None, least=1, most=1 << 20
    )
    test_file: str | None = option("other held-out shards, for the final models only", None)
    link_mbps: float = option("the link for which times are calculated", 1000.0, above=0)
    target_loss: float | None = option("(default: all-reduce's final loss)", None, above=0)


def run(argv: Sequence[str]) -> None:
    options, rest = parse_known(CompareOptions, argv, "codistill compare", __doc__)
    if (me := launched()) and me.world_size > 1:
        raise InputError("compare starts its own ranks; run it once, with --num_ranks")
    if not options.seeds:
        raise InputError("--seeds needs at least one number")
    ranks = [f"--num_ranks={options.num_ranks}"] * bool(options.num_ranks)
    recipe = parse_options([*rest, *ranks, f"--output_dir={options.output_dir}"])
    variants = read_variants(rest, TrainOptions)
    methods = choose_methods(recipe, variants, options.methods, options.num_ranks)
    results = Comparison(options.output_dir, options.link_mbps, options.target_loss)
    if (options.output_dir / RECORD).exists():
        Comparison.open(options.output_dir / RECORD)  # Another program's file is refused.
    compare(methods, options.seeds, options.test_file, results)
    print(markdown(results.table()))

"""Train a recipe by several methods and from several seeds, on this machine, and tabulate them.

Any other flag is `codistill train`'s, and applies to every run. The same command again goes on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from codistill.cli.recipes import Recipe
from codistill.cli.settings import resolve_settings
from codistill.cli.train import parse_train_config
from codistill.config import TrainConfig
from codistill.distributed.environment import launched
from codistill.errors import InputError, logger
from codistill.experiments.methods import BASELINES, MODES, Variant, choose_methods
from codistill.finetuning.config import SuiteConfig
from codistill.options.fields import SEED_LIMITS, option
from codistill.options.flags import parse
from codistill.options.layers import Layer, Origin


@dataclass(frozen=True, kw_only=True)
class Config:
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
    tasks: Path | None = option("end by scoring every run on this folder of tasks", None)
    quick: bool = option("score them on the quick suite only", False)


def read_variants(recipes: Sequence[Path]) -> dict[str, Variant]:
    """Their `[compare.NAME]` tables."""
    variants = {}
    for recipe in map(Recipe.open, recipes):
        for name, values in recipe.tables.get("compare", {}).items():
            if not isinstance(values, dict):
                raise InputError(
                    f"{recipe.path}: {name} belongs in a table such as [compare.diloco]"
                )
            method = values.pop("method", "")
            if not isinstance(method, str):
                raise InputError(f"{recipe.path}: {name}'s method must be a string")
            origin = Origin(f"[compare.{name}] of {recipe.path}", by_user=True)
            variants[name] = Variant(method, Layer(origin, recipe.checked(TrainConfig, values)))
    return variants


def run(argv: Sequence[str]) -> None:
    rest: list[str] = []
    config = parse(Config, argv, "compare", __doc__, unknown=rest)
    if (me := launched()) and me.world_size > 1:
        raise InputError("compare starts its own ranks; run it once, with --num_ranks")
    if not config.seeds:
        raise InputError("--seeds needs at least one number")
    if config.quick and not config.tasks:
        raise InputError("--quick applies only with --tasks")
    ranks = [f"--num_ranks={config.num_ranks}"] * bool(config.num_ranks)
    words = [*rest, *ranks, f"--output_dir={config.output_dir}"]
    recipe = resolve_settings(words, None, logger.warning, keep_idle=True)
    methods = choose_methods(recipe, read_variants(recipe.recipe), config.methods, config.num_ranks)
    from codistill.experiments.results import RECORD, Comparison, markdown
    from codistill.experiments.runs import compare, plan_scoring

    results = Comparison(config.output_dir, config.link_mbps, config.target_loss)
    if (config.output_dir / RECORD).exists():
        Comparison.open(config.output_dir / RECORD)  # Another program's file is refused.
    suite = SuiteConfig(tasks=config.tasks, quick=config.quick) if config.tasks else None
    parse_run = partial(parse_train_config, report=lambda _: None)  # Each run reports for itself.
    scoring = suite and plan_scoring(methods, config.seeds, suite, config.output_dir, parse_run)
    compare(methods, config.seeds, config.test_file, results, parse_run)
    print(markdown(results.table()), flush=True)
    if scoring:
        print(f"\n{markdown(scoring().table())}")

"""Score models on a folder of tasks over several seeds, and print one table.

The table also goes to scores.json and index.html. The same command again goes on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.cli.finetune import refuse_launcher
from codistill.cli.model_choice import ModelChoice
from codistill.eval.task_config import FinetuneConfig, SuiteConfig
from codistill.utils.errors import InputError
from codistill.utils.flags import parse
from codistill.utils.host import exit_on_signal
from codistill.utils.options import SEED_LIMITS, option


@dataclass(frozen=True, kw_only=True)
class Config:
    model: tuple[str, ...] = option(
        "runs, snapshots, or Hugging Face folders or names", positional=True
    )
    team: int | None = option("which team of each run (default: the best)", None, least=0)
    output_dir: Path = option("for the results", Path("scores"))
    seeds: tuple[int, ...] = option("fine-tune once from each", (1, 2, 3), **SEED_LIMITS)
    random_baseline: bool = option("also score each architecture from random weights", False)
    suite: SuiteConfig
    finetune: FinetuneConfig


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "score", __doc__)
    refuse_launcher("score")
    if not config.seeds:
        raise InputError("--seeds needs at least one number")
    from codistill.eval.suite import read_suite
    from codistill.experiments.results import markdown
    from codistill.experiments.scoring import check_folder, entrants, score

    check_folder(config.output_dir)
    suite, finetune = read_suite(config.suite), config.suite.shortened(config.finetune)
    saved = {name: ModelChoice(model=name, team=config.team).open() for name in config.model}
    for name in (name for name, model in saved.items() if model.vocabulary is None):
        raise InputError(f"{name} has no tokenizer; export it with --vocab_file, and score that")
    models = entrants(saved, config.random_baseline)
    with exit_on_signal():
        print(markdown(score(models, suite, config.seeds, finetune, config.output_dir).table()))

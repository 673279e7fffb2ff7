"""Score models on a folder of tasks over several seeds, and print one table.

The table also goes to scores.json and index.html. The same command again goes on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from codistill.cli.finetune import refuse_launcher
from codistill.cli.model_choice import ModelChoice
from codistill.distributed.host import exit_on_signal
from codistill.errors import InputError, no_effect
from codistill.finetuning.config import FinetuneConfig, SuiteConfig
from codistill.options.fields import SEED_LIMITS, changed, option
from codistill.options.flags import parse

if TYPE_CHECKING:
    from codistill.checkpoint.loading import SavedModel
    from codistill.experiments.suite import Suite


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
    from codistill.checkpoint.search import candidates
    from codistill.experiments.results import markdown
    from codistill.experiments.scoring import check_folder, entrants, score
    from codistill.experiments.suite import read_suite
    from codistill.finetuning.own_head import check_head
    from codistill.finetuning.tasks import Task
    from codistill.storage.hub import locate

    check_folder(config.output_dir)
    suite, finetune = read_suite(config.suite), config.suite.shortened(config.finetune)
    runs = [name for name in config.model if candidates(locate(name))]
    teams = {name: config.team if name in runs or not runs else None for name in config.model}
    saved = {name: ModelChoice(model=name, team=team).open() for name, team in teams.items()}
    for name in (name for name, model in saved.items() if model.vocabulary is None):
        raise InputError(f"{name} has no tokenizer; export it with --vocab_file, and score that")
    _name_idle_flags(config, list(saved.values()), suite)
    for model, task in product(saved.values(), suite.values()):
        if isinstance(task, Task) and not finetune.new_head:
            check_head(model, task)
    models = entrants(saved, config.random_baseline)
    with exit_on_signal():
        print(markdown(score(models, suite, config.seeds, finetune, config.output_dir).table()))


def _name_idle_flags(config: Config, models: "list[SavedModel]", suite: "Suite") -> None:
    """A flag has an effect if it has one on any model and task."""
    from codistill.finetuning.tasks import Task
    from codistill.job.finetune import idle_options

    tasks = [task for task in suite.values() if isinstance(task, Task)]
    if config.suite.max_pairs and len(tasks) == len(suite):
        no_effect("max_pairs", "no task has minimal pairs")
    if not tasks:
        for flag in changed(config):
            if flag in {"seeds", *changed(config.finetune)} - {"max_seq_length"}:
                no_effect(flag, "minimal pairs need no fine-tuning")
        return
    first, *others = (idle_options(config.finetune, *each) for each in product(models, tasks))
    for flag, reason in first.items():
        if all(flag in each for each in others):
            no_effect(flag, reason)

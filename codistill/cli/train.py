"""Pretrain an encoder, as one team or as several that codistil. The same command again resumes.

For example, to go on with a published model on your own text:

  codistill train --text my_corpus --init_checkpoint FacebookAI/roberta-base --output_dir runs/mine

Or to train a small new model, and a vocabulary for it:

  codistill train --text my_corpus --config_file modern-tiny --output_dir runs/new

Add `--recipe slow-link` to train it as two teams that exchange very little.

On a cluster, start it as `torchrun ... -m codistill train`.
"""

from collections.abc import Callable, Sequence

from codistill.cli.settings import resolve_settings
from codistill.config import TrainConfig as Config
from codistill.errors import logger
from codistill.options.flags import overridden


def parse_train_config(
    argv: Sequence[str], report: Callable[[str], None] = logger.warning
) -> Config:
    return resolve_settings(argv, __doc__, report)


def run(argv: Sequence[str]) -> None:
    notes = overridden(argv)
    config = parse_train_config(argv, notes.append)
    from codistill.job.launch import launch

    launch(config, ["train", *argv], notes)

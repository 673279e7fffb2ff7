"""Turn text into a tokenizer, training shards and a held-out shard.

For example, with a new tokenizer that suits the text, or with a published model's:

  codistill prepare my_corpus --output_dir shards
  codistill prepare my_corpus --output_dir shards --tokenizer FacebookAI/roberta-base

After a kill, the same command does what is left. To share the work among machines:

  codistill prepare s3://bucket/text --output_dir s3://bucket/shards --num_tasks 64 --task_id 0
"""

from collections.abc import Sequence

from codistill.cli.recipes import open_recipes
from codistill.data.prepare.config import PrepareConfig as Config
from codistill.errors import logger
from codistill.options.flags import read_flags, resolve


def run(argv: Sequence[str]) -> None:
    typed = read_flags(Config, argv, "prepare", __doc__)
    recipes = open_recipes(typed)
    for recipe in recipes:
        if not recipe.tables.get("prepare"):
            logger.warning(
                f"--recipe {recipe.path.name}: no effect, since it has no [prepare] table"
            )
    layers = [recipe.layer(Config, "prepare") for recipe in recipes]
    config = resolve(Config, [*layers, typed], "prepare")
    from codistill.data.prepare.run import prepare

    print(f"{config.output_dir}: {prepare(config)}")

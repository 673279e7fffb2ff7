"""Turn text into a tokenizer, training shards and a held-out shard.

For example, with a published model's tokenizer, or with a new one:

  codistill prepare my_corpus --output_dir shards --tokenizer FacebookAI/roberta-base
  codistill prepare my_corpus --output_dir shards --tokenizer_type bpe --vocab_size 32768
"""

from collections.abc import Sequence

from codistill.cli.recipes import open_recipes
from codistill.data.prepare_config import PrepareConfig as Config
from codistill.utils.flags import read_flags, resolve


def run(argv: Sequence[str]) -> None:
    typed = read_flags(Config, argv, "prepare", __doc__)
    recipes = [recipe.layer(Config, "prepare") for recipe in open_recipes(typed)]
    config = resolve(Config, [*recipes, typed], "prepare")
    from codistill.data.prepare import prepare

    print(f"{config.output_dir}: {prepare(config)}")

"""Turn text into a tokenizer, training shards and a held-out shard.

For example, with a published model's tokenizer, or with a new one:

  codistill prepare my_corpus --output_dir shards --tokenizer FacebookAI/roberta-base
  codistill prepare my_corpus --output_dir shards --tokenizer_type bpe --vocab_size 32768
"""

from collections.abc import Sequence

from codistill.cli.recipes import expand_recipe
from codistill.data.prepare_config import PrepareConfig as Config
from codistill.utils.flags import parse


def run(argv: Sequence[str]) -> None:
    flags = expand_recipe(argv, Config, {"prepare": True})
    config = parse(Config, flags, "prepare", __doc__)
    from codistill.data.prepare import prepare

    print(f"{config.output_dir}: {prepare(config)}")

"""Turn text into a vocabulary, training shards and a held-out shard."""

from collections.abc import Sequence

from codistill.cli.recipes import expand_recipe
from codistill.data.config import PrepareConfig as Config
from codistill.utils.flags import parse


def run(argv: Sequence[str]) -> None:
    flags = expand_recipe(argv, Config, {"prepare": True})
    config = parse(Config, flags, "prepare", __doc__)
    from codistill.data.prepare import prepare

    made = prepare(config)
    print(
        f"{config.output_dir}: {made.training_rows:,} training rows, "
        f"{made.test_rows:,} held-out rows, {made.vocab_size:,} tokens in vocab.txt"
    )

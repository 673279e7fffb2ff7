"""Turn text into a vocabulary, training shards and a held-out shard."""

from collections.abc import Sequence

from codistill.data.options import PrepareOptions
from codistill.data.prepare import prepare
from codistill.flags import parse
from codistill.recipes import expand_recipe


def run(argv: Sequence[str]) -> None:
    flags = expand_recipe(argv, PrepareOptions, {"prepare": True})
    options = parse(PrepareOptions, flags, "codistill prepare", __doc__)
    made = prepare(options)
    print(
        f"{options.output_dir}: {made.training_rows:,} training rows, "
        f"{made.test_rows:,} held-out rows, {made.vocab_size:,} pieces in vocab.txt"
    )

"""Print a model's loss and accuracy on held-out shards, as one JSON object."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from codistill.cli.model_choice import ModelChoice
from codistill.errors import InputError, logger, no_effect
from codistill.optim.config import PrecisionName
from codistill.options.fields import option
from codistill.options.flags import parse


@dataclass(frozen=True, kw_only=True)
class Config(ModelChoice):
    input_file: str = option("a folder, glob or zip; its 'test' shards are used if it has any")
    num_eval_examples: int = option("rows to use, at most", 10_000, least=1)
    eval_batch_size: int = option("rows at a time", 64, least=1)
    max_seq_length: int | None = option(
        "the tokens in a sample of token shards (default: as prepared)", None, least=5
    )
    precision: PrecisionName = option("auto is bf16 where that is faster", "fp32")


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "evaluate", __doc__)
    from codistill.data.shards.reader import find_shards, shards_vocabulary
    from codistill.data.tokenizer.vocabulary import check_same_vocabulary
    from codistill.distributed.teams import accelerator
    from codistill.eval.held_out import evaluate, held_out_rows
    from codistill.metrics.jsonl import finite
    from codistill.models.config import limits_of
    from codistill.optim.precision import choose_precision

    source = config.input_file
    splits, saved = find_shards(source), config.open(source)
    check_same_vocabulary(shards_vocabulary(source), source, saved.vocabulary, saved.origin)
    if not splits.test:
        logger.warning(f"no shard in {source} has 'test' in its name; using the others")
    if config.max_seq_length and not any(each.holds_tokens for each in splits.for_evaluation):
        no_effect("max_seq_length", f"the rows in {source} were cut when they were prepared")
    batches = held_out_rows(
        splits.for_evaluation,
        limits_of(saved.config, vocabulary=saved.vocabulary or shards_vocabulary(source)),
        config.num_eval_examples,
        config.eval_batch_size,
        config.max_seq_length,
    )
    if (first := next(batches, None)) is None:
        raise InputError(f"no rows to evaluate in {source}")
    device = accelerator()
    precision = choose_precision(config.precision, device, saved.config.hidden_size)
    results = evaluate(saved.model().to(device), chain([first], batches), precision)
    if splits.for_evaluation[0].holds_tokens:
        results.pop("eval_nsp_accuracy", None)
    if not math.isfinite(results["eval_mlm_loss"]):
        logger.warning(
            f"{saved.origin}'s loss is not finite, so it has diverged; try an earlier --step"
        )
    print(json.dumps(finite(results)))

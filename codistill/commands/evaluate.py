"""Print a model's loss and accuracy on held-out shards, as one JSON object."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from codistill.commands.model_choice import ModelChoice
from codistill.data.shards import find_shards, shards_vocabulary
from codistill.errors import InputError, notice
from codistill.flags import option, parse
from codistill.teams import accelerator
from codistill.training.evaluation import evaluate, held_out_rows
from codistill.training.metrics import finite
from codistill.training.models import limits_of
from codistill.training.precision import PrecisionName, choose_precision
from codistill.training.saved import check_same_vocabulary


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(ModelChoice):
    input_file: str = option("a folder, glob or zip; its 'test' shards are used if it has any")
    num_eval_examples: int = option("rows to use, at most", 10_000, least=1)
    eval_batch_size: int = option("rows at a time", 64, least=1)
    precision: PrecisionName = option("auto is bf16 where that is faster", "fp32")


def run(argv: Sequence[str]) -> None:
    options = parse(EvaluateOptions, argv, "codistill evaluate", __doc__)
    source = options.input_file
    splits, vocabulary = find_shards(source), shards_vocabulary(source)
    saved = options.open(vocabulary)
    check_same_vocabulary(vocabulary, source, saved.vocabulary, saved.origin)
    if not splits.test:
        notice(f"no shard in {source} has 'test' in its name; using the others")
    batches = held_out_rows(
        splits.for_evaluation,
        limits_of(saved.config),
        options.num_eval_examples,
        options.eval_batch_size,
    )
    if (first := next(batches, None)) is None:
        raise InputError(f"no rows to evaluate in {source}")
    device = accelerator()
    precision = choose_precision(options.precision, device, saved.config.hidden_size)
    results = evaluate(saved.model().to(device), chain([first], batches), precision)
    if not math.isfinite(results["eval_mlm_loss"]):
        notice(f"{saved.origin}'s loss is not finite, so it has diverged; try an earlier --step")
    print(json.dumps(finite(results)))

"""The quick start's last line: held-out accuracy, beside that of guessing the commonest token.

python launch/closing_figure.py MODEL SHARDS
"""

import sys

import numpy as np

from codistill.checkpoint.loading import open_model
from codistill.eval.held_out import evaluate, evaluation_shards, held_out_rows
from codistill.job.finetune import vocabulary_of
from codistill.models.config import limits_of


def verdict(model: str, shards: str) -> str:
    vocabulary = vocabulary_of(saved := open_model(model))
    found = evaluation_shards(shards, vocabulary, model)
    # Some of the tokens to predict are left in view, and copying those would flatter the model.
    mask = vocabulary.special_ids["mask"]
    batches = [
        rows._replace(labels=np.where(rows.input_ids == mask, rows.labels, -1))
        for rows in held_out_rows(found, limits_of(saved.config), most=10_000, batch_size=64)
    ]
    hidden = np.concatenate([rows.labels[rows.labels >= 0] for rows in batches])
    accuracy = evaluate(saved.model(), batches, "fp32")["eval_mlm_accuracy"]
    counts = np.bincount(hidden, minlength=1)
    return (
        f"In text that it never saw, the model guesses {accuracy:.1%} of {len(hidden):,} hidden "
        f"tokens.\nAlways guessing the commonest of them, {vocabulary.tokens[counts.argmax()]!r}, "
        f"would get {counts.max() / max(1, len(hidden)):.1%}."
    )


if __name__ == "__main__":
    print(verdict(*sys.argv[1:]))

"""Fine-tune a model on labelled texts, pairs or tagged words, and print its metrics as JSON.

The output folder loads in transformers, and holds the predictions for the evaluation file.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.cli.model_choice import ModelChoice
from codistill.distributed.environment import launched
from codistill.distributed.host import exit_on_signal
from codistill.errors import InputError, abridged, logger, no_effect
from codistill.finetuning.config import FinetuneConfig, TaskConfig
from codistill.options.fields import SEED_LIMITS, changed, option
from codistill.options.flags import parse
from codistill.storage.local import write_json, write_text
from codistill.storage.outputs import output_folder

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Config(ModelChoice):
    output_dir: Path = option("a new or empty folder")
    seed: int = option("the seed of the new head, the order and dropout", 42, **SEED_LIMITS)
    task: TaskConfig
    finetune: FinetuneConfig


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "finetune", __doc__)
    refuse_launcher("finetune")
    from codistill.eval.progress import Progress
    from codistill.finetuning.tasks import read_task

    task, progress = read_task(config.task), Progress("fine-tuning")
    for split in (task.train, task.eval):
        progress.note(f"{split.path} is read as {split.about}")
    progress.note(task.describe(most_labels=100))
    if {task.train.about, task.eval.about} <= {"Parquet", "Arrow"}:
        for flag in sorted(changed(config.task).keys() & {"encoding", "encoding_errors"}):
            no_effect(flag, "Parquet and Arrow files are always UTF-8")
    with exit_on_signal(), output_folder(config.output_dir) as scratch:
        from codistill.checkpoint.card import Card, Scores, public_name, write_card
        from codistill.checkpoint.export import write_model
        from codistill.experiments.scoring import build_finetuner
        from codistill.finetuning.measuring import baseline, measure
        from codistill.finetuning.own_head import left_behind
        from codistill.job.finetune import idle_options

        finetuner = build_finetuner(config.open(), config.finetune)
        for flag, reason in idle_options(config.finetune, finetuner.saved, task).items():
            no_effect(flag, reason)
        model = finetuner.train(task, config.seed, progress)
        if left := left_behind(finetuner.saved):
            logger.warning(f"a classifier does not use {abridged(left)}, so the result lacks them")
        guesses = finetuner.predict(model, task)
        results = (scores := measure(task, guesses)) | {
            "baseline": baseline(task),
            "train_rows": len(task.train.texts),
            "eval_rows": len(task.eval.texts),
        }
        write_model(model.published(), scratch, finetuner.max_length)
        files = task.train.path, task.eval.path
        card = Card.of_command("finetune", config.model, files, changed(config))
        write_card(scratch, card.scored(Scores(scores, public_name(task.eval.path))))
        pairs = zip(task.eval.labels, guesses, strict=True)
        lines = (json.dumps({"label": label, "prediction": guess}) + "\n" for label, guess in pairs)
        write_text(scratch / "predictions.jsonl", "".join(lines))
        write_json(scratch / "results.json", {"format": FORMAT_VERSION, **results})
    print(json.dumps(results))


def refuse_launcher(command: str) -> None:
    if (me := launched()) and me.world_size > 1:
        raise InputError(f"{command} uses one device; run it once, without a launcher")

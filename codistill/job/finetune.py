"""Fine-tuning an encoder on a task, by the trainer, in this process."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.resume import ResumePoint
from codistill.checkpoint.snapshot import TrainState
from codistill.config import TrainConfig
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import Diverged, InputError
from codistill.eval.progress import Progress
from codistill.finetuning.config import FinetuneConfig
from codistill.finetuning.heads import with_head_for
from codistill.finetuning.measuring import guesses_from, predict
from codistill.finetuning.own_head import check_head, own_labels
from codistill.finetuning.rows import encode_split, with_labels
from codistill.finetuning.samples import TaskSamples
from codistill.finetuning.tasks import Task
from codistill.metrics.sinks import MetricsSink, Row
from codistill.models.config import limits_of
from codistill.optim.precision import choose_precision
from codistill.options.fields import build, changed, replace
from codistill.spec.data import TrainingData
from codistill.spec.execution import Execution
from codistill.spec.models import TeamModels
from codistill.spec.run import RunSpec
from codistill.training.loop import Trainer
from codistill.training.trial import ALONE

_FLAGS = {
    "output_dir": Path(),
    "skip_checkpoint": True,
    "num_workers": 0,
    "lr_schedule": "polynomial",
    "lr_decay_power": 1.0,
    "init_loss_scale": 2.0**12,
    # The defaults of these are tuned for pretraining.
    "beta1": 0.9,
    "beta2": 0.999,
    "embedding_lr_scale": 1.0,
}
_REPORTS = 10


def diverged(origin: str) -> Diverged:
    return Diverged(
        f"{origin} gave values that are not finite; lower --learning_rate, "
        "use --precision fp32, or try an earlier snapshot"
    )


def vocabulary_of(saved: SavedModel) -> Vocabulary:
    if saved.vocabulary is None:
        raise InputError(
            f"{saved.origin} has no tokenizer; give its vocab.txt or tokenizer.json as --vocab_file"
        )
    return saved.vocabulary


@dataclass(frozen=True)
class Finetuner:
    """A pretrained model with the settings for fine-tuning it. `saved` is never changed."""

    saved: SavedModel
    config: FinetuneConfig
    device: torch.device

    @property
    def max_length(self) -> int:
        return min(self.config.max_seq_length, self.saved.config.max_length)

    def start(self, task: Task) -> SavedModel:
        """The model from which this task is learnt. It raises if a head would be lost unasked."""
        if self.config.new_head:
            return self.saved.without_task_head()
        check_head(self.saved, task)
        return self.saved

    def names(self, task: Task) -> list[str]:
        """For each of the model's classes, the task's name for it."""
        start = self.start(task)
        return own_labels(start, task) if start.task_head else task.label_names

    def train(self, task: Task, seed: int, progress: Progress) -> SavedModel:
        """The result has its task's head as a part of it."""
        goes_on, model = self.start(task).task_head, with_head_for(task, self.start(task))
        if goes_on:
            progress.note(f"going on from the head of {self.saved.origin}")
        if task.kind == "regression":  # Standard scores suit one learning rate, whatever the scale.
            scores = np.array(task.train.labels)
            labels = ((scores - scores.mean()) / scores.std()).tolist()
            if goes_on:
                model = _rescaled(model, 1 / scores.std(), -scores.mean() / scores.std())
        else:
            numbers = {name: at for at, name in enumerate(self.names(task))}
            labels = [numbers[label] for label in task.train.each_label()]
        rows = encode_split(task.train, model.config, vocabulary_of(self.saved), self.max_length)
        model = self._fit(model, TaskSamples(with_labels(rows, labels)), seed, progress)
        return _rescaled(model, scores.std(), scores.mean()) if task.kind == "regression" else model

    def _fit(
        self, start: SavedModel, samples: TaskSamples, seed: int, progress: Progress
    ) -> SavedModel:
        if not start.config.unpadded:
            return self._trained(start, samples, seed, progress)
        # The rows of other tokens would get no gradient, yet updating them is most of a small step.
        tokens = np.unique(samples.ids)
        samples.ids[:] = np.searchsorted(tokens, samples.ids)
        table = start.weights["words.weight"].to(torch.float32, copy=True)
        config = dataclasses.replace(start.config, vocab_size=len(tokens), tie_word_embeddings=True)
        weights = start.fitted(start.config) | {"words.weight": table[tokens]}
        few = dataclasses.replace(start, config=config, weights=weights)
        weights = self._trained(few, samples, seed, progress).weights
        table[tokens] = weights["words.weight"]
        return dataclasses.replace(start, weights=weights | {"words.weight": table})

    def _trained(
        self, start: SavedModel, samples: TaskSamples, seed: int, progress: Progress
    ) -> SavedModel:
        own, width = self.config, start.config.hidden_size
        steps, peak = own.steps(samples.size), own.peak_lr(width)
        flags = _FLAGS | {"max_steps": steps, "learning_rate": peak}
        flags |= {"train_batch_size": min(own.train_batch_size, samples.size)}
        flags |= {"log_freq": math.ceil(steps / _REPORTS), "max_skipped_steps": steps + 1}
        for name in ("optimizer", "warmup_proportion", "weight_decay_rate"):
            flags[name] = getattr(own, name)
        spec = RunSpec(
            config=build(_TaskRunConfig, flags),
            team_size=1,
            models=TeamModels([start.config], start.vocabulary, start=start),
            teacher=None,
            limits=limits_of(start.config),
            precision=choose_precision(own.precision, self.device, width),
            execution=Execution(),
            data=TrainingData.of_task(samples, ""),
            resume=ResumePoint(TrainState(seed)),
            on_target=False,
            notes=[],
        )
        about = (
            f"{steps:,} steps at a peak rate of {peak:.2g}, in {spec.precision} on {self.device}"
        )
        with progress.bar(about, steps) as bar, Trainer(spec, ALONE, self.device) as trainer:
            trainer.members[0].sinks = [_ProgressSink(progress, bar, steps, self.saved.origin)]
            trainer.train()
        weights = {k: v.cpu() for k, v in trainer.train_module.saved_weights.items()}
        return dataclasses.replace(start, weights=weights)

    def predict(self, model: SavedModel, task: Task) -> list[Any]:
        """A guess for each evaluation row, in the form of its label."""
        rows = encode_split(task.eval, model.config, vocabulary_of(self.saved), self.max_length)
        outputs = predict(model.model().to(self.device), rows)
        if not outputs.isfinite().all():
            raise diverged(self.saved.origin)
        return guesses_from(outputs, task, self.names(task))


class _TaskRunConfig(TrainConfig):
    has_task = True


@dataclass
class _ProgressSink(MetricsSink):
    progress: Progress
    bar: tqdm
    steps: int
    origin: str

    def tick(self) -> None:
        self.bar.update()

    def write(self, step: int, row: Row) -> None:
        if not math.isfinite(row["loss"]):
            raise diverged(self.origin)
        self.progress.note(f"step {step:,}/{self.steps:,}  loss {row['loss']:.3f}")


def _rescaled(model: SavedModel, factor: float, shift: float) -> SavedModel:
    """With a regression's output changed from `y` to `y × factor + shift`."""
    own = model.fitted(model.config)
    *_, bias = (name for name in own if name.endswith("bias") and own[name].shape == (1,))
    weight = bias.removesuffix("bias") + "weight"
    changes = {weight: own[weight] * factor, bias: own[bias] * factor + shift}
    return dataclasses.replace(model, weights=model.weights | changes)


def idle_options(config: FinetuneConfig, saved: SavedModel, task: Task) -> dict[str, str]:
    """The options that were given but can change nothing here, each with the reason."""
    idle, rows = {}, len(task.train.texts)
    if config.new_head and not (saved.task_head or saved.source_files.learnt_modules):
        idle["new_head"] = f"{saved.origin} has no head for a task"
    if changed(config).get("max_seq_length", 0) > (most := saved.config.max_length):
        idle["max_seq_length"] = f"{saved.origin} takes at most {most} tokens"
    steps, usual = config.steps(rows), replace(config, num_train_epochs=None).steps(rows)
    if config.max_steps and config.max_steps > steps:
        idle["max_steps"] = f"the schedule has only {steps:,} steps; raise --num_train_epochs"
    if config.num_train_epochs and config.max_steps == steps == usual:
        idle["num_train_epochs"] = "--max_steps ends the schedule sooner"
    return idle

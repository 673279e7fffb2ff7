"""Fine-tuning an encoder on a task, on one device, and measuring the result."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.checkpoint.loading import SavedModel
from codistill.data.seeds import derive_seed
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.eval.progress import Progress
from codistill.finetuning.config import FinetuneConfig
from codistill.finetuning.metrics import class_metrics, entity_metrics, score_metrics
from codistill.finetuning.model import TaskModel, build_task_model
from codistill.finetuning.own_head import check_head
from codistill.finetuning.rows import (
    TokenRow,
    encode_texts,
    encode_words,
    for_split_words,
    inference_batches,
    longest_first,
    pack,
)
from codistill.finetuning.tasks import Split, Task
from codistill.ops.transfer import send
from codistill.optim.config import OptimizerConfig, PrecisionConfig
from codistill.optim.optimizer import optimizer_class
from codistill.optim.parameters import Parameters
from codistill.optim.precision import LossScale, autocast, choose_precision
from codistill.optim.schedule import Schedule
from codistill.options.fields import changed, replace

_USUAL_MOMENTS = OptimizerConfig(beta1=0.9, beta2=0.999, embedding_lr_scale=1.0)
"""The defaults of these are tuned for pretraining."""
_REPORTS = 10
"""How often in a run the host waits for the device, to show the loss."""


class Diverged(InputError):
    def __init__(self, origin: str) -> None:
        super().__init__(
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

    @property
    def precision(self) -> str:
        return choose_precision(self.config.precision, self.device, self.saved.config.hidden_size)

    def vocabulary(self, task: Task) -> Vocabulary:
        vocabulary = vocabulary_of(self.saved)
        return for_split_words(vocabulary) if task.kind == "tagging" else vocabulary

    def encode(self, task: Task, split: Split) -> list[TokenRow]:
        vocabulary = self.vocabulary(task)
        if task.kind == "tagging":
            return encode_words(split, vocabulary, self.max_length)
        return encode_texts(split, vocabulary, self.max_length, bool(self.saved.config.token_types))

    def start(self, task: Task) -> SavedModel:
        """The model from which this task is learnt. It raises if a head would be lost unasked."""
        if self.config.new_head:
            return self.saved.without_task_head()
        check_head(self.saved, task)
        return self.saved

    def train(self, task: Task, seed: int, progress: Progress) -> TaskModel:
        torch.manual_seed(derive_seed(seed, "finetune"))
        model = build_task_model(self.start(task), task).to(self.device)
        if model.goes_on:
            progress.note(f"going on from the head of {self.saved.origin}")
        rows = self.encode(task, task.train)
        if task.kind == "regression":  # Standard scores suit one learning rate, whatever the scale.
            scores = np.array(task.train.labels)
            values = ((scores - scores.mean()) / scores.std()).tolist()
            if model.goes_on:
                model.rescale(1 / scores.std(), -scores.mean() / scores.std())
        else:
            ids = {name: at for at, name in enumerate(model.label_names)}
            values = [ids[label] for label in task.train.each_label()]
        targets = _take(values, [len(row.marked) or 1 for row in rows])
        tokens = torch.tensor(sorted(set(chain.from_iterable(row.ids for row in rows))))
        with model.only_tokens(send(tokens, self.device)):
            self._fit(model, rows, targets, seed, progress)
        if task.kind == "regression":
            model.rescale(scores.std(), scores.mean())
        return model.eval()

    def _fit(
        self,
        model: TaskModel,
        rows: Sequence[TokenRow],
        targets: Sequence[list[Any]],
        seed: int,
        progress: Progress,
    ) -> None:
        config, precision, steps = self.config, self.precision, self.config.steps(len(rows))
        peak = config.peak_lr(self.saved.config.hidden_size)
        schedule = Schedule(peak, steps, config.warmup_proportion, power=1, continuous=True)
        settings = replace(
            _USUAL_MOMENTS, optimizer=config.optimizer, weight_decay_rate=config.weight_decay_rate
        )
        parameters = Parameters(dict(model.named_parameters()), model.hidden_matrices())
        optimizer = optimizer_class(config.optimizer)(parameters, settings)
        if not model.config.unpadded:
            optimizer.spare_unused_weights()
        scale = LossScale.from_config(PrecisionConfig(init_loss_scale=2.0**12), precision)
        scale.to(self.device)
        batches = islice(shuffled_batches(len(rows), config.train_batch_size, seed), steps)
        about = f"{steps:,} steps at a peak rate of {peak:.2g}, in {precision} on {self.device}"
        losses: list[Tensor] = []
        with progress.bar(about, steps) as bar:
            for step, chosen in enumerate(batches):
                chosen = longest_first(rows, chosen)
                batch = pack([rows[at] for at in chosen]).to(self.device)
                wanted = send(torch.tensor([t for at in chosen for t in targets[at]]), self.device)
                with autocast(self.device, precision):
                    logits = model(batch)
                if model.kind == "regression":
                    loss = F.mse_loss(logits[:, 0], wanted)
                else:
                    loss = F.cross_entropy(logits, wanted)
                (loss * scale.value).backward()
                lr = torch.full((), schedule(step), device=self.device)
                scale.update(~optimizer.step(lr, scale.value).isfinite())
                losses.append(loss.detach())
                bar.update()
                if len(losses) >= steps / _REPORTS or step + 1 == steps:
                    if not math.isfinite(mean_loss := torch.stack(losses).mean().item()):
                        raise Diverged(self.saved.origin)
                    progress.note(f"step {step + 1:,}/{steps:,}  loss {mean_loss:.3f}")
                    losses.clear()

    @torch.no_grad()
    def predict(self, model: TaskModel, task: Task) -> list[Any]:
        """A guess for each evaluation row, in the form of its label.

        This runs in fp32, as the exported model does in transformers.
        """
        rows = self.encode(task, task.eval)
        found: dict[int, Tensor] = {}
        for chosen in inference_batches(rows):
            logits = model(pack([rows[at] for at in chosen]).to(self.device)).cpu()
            sizes = [len(rows[at].marked) or 1 for at in chosen]
            found.update(zip(chosen, logits.split(sizes), strict=True))
        logits = torch.cat([found[at] for at in range(len(rows))])
        if not logits.isfinite().all():
            raise Diverged(self.saved.origin)
        if task.kind == "regression":
            return logits[:, 0].tolist()
        guesses = [model.label_names[at] for at in logits.argmax(1).tolist()]
        return (
            _take(guesses, list(map(len, task.eval.texts))) if task.kind == "tagging" else guesses
        )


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


def shuffled_batches(rows: int, size: int, seed: int) -> Iterator[list[int]]:
    """Endless epochs, each a new permutation of all the rows.

    Labelled files are often sorted by class, so pretraining's shuffle within blocks would not do.
    """
    for epoch in count():
        order = np.random.PCG64(derive_seed(seed, epoch)).random_raw(rows).argsort().tolist()
        yield from (order[start : start + size] for start in range(0, rows, size))


def measure(task: Task, guesses: Sequence[Any]) -> dict[str, float]:
    """The task's metrics, of which `task.metric` is one."""
    if task.kind == "regression":
        return score_metrics(task.eval.labels, guesses)
    if task.kind == "tagging" and task.metric == "f1":
        return entity_metrics(task.eval.labels, guesses)
    flat = list(chain.from_iterable(guesses)) if task.kind == "tagging" else guesses
    return class_metrics(list(task.eval.each_label()), flat, task.label_names)


def baseline(task: Task) -> float:
    """The usual metric for always guessing the training file's commonest label."""
    guess = Counter(task.train.each_label()).most_common(1)[0][0]
    guesses = [[guess] * len(row) if task.kind == "tagging" else guess for row in task.eval.texts]
    return measure(task, guesses)[task.metric]


def _take(values: Sequence[Any], sizes: Sequence[int]) -> list[list[Any]]:
    remaining = iter(values)
    return [list(islice(remaining, size)) for size in sizes]

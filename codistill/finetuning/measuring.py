"""A task model's outputs, and how good they are: against labels, or against its teacher's."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.finetuning.metrics import (
    class_metrics,
    entity_metrics,
    marks_entities,
    score_metrics,
)
from codistill.finetuning.rows import TokenRow, grouped, inference_batches, pack
from codistill.finetuning.tasks import Task
from codistill.models.base import Bert
from codistill.models.families import TaskShape


class Tests(NamedTuple):
    rows: list[TokenRow]
    """Those of the task's evaluation file, or else held-out text."""
    task: Task | None
    names: list[str]
    """For each of the model's classes, the task's name for it."""


@torch.no_grad()
def predict(model: Bert, rows: Sequence[TokenRow]) -> Tensor:
    """An output for each row, or a tagger's for each marked token. It runs in fp32."""
    assert model.config.task is not None
    device, tags = next(model.parameters()).device, model.config.task.kind == "tags"
    found: dict[int, Tensor] = {}
    for chosen in inference_batches(rows):
        batch = pack([rows[at] for at in chosen])
        outputs = model(batch.to(device))["task"].cpu()
        sizes = [len(rows[at].marked) if tags else 1 for at in chosen]
        outputs = outputs[batch.outputs[batch.sequences :]] if tags else outputs
        found.update(zip(chosen, outputs.split(sizes), strict=True))
    return torch.cat([found[at] for at in range(len(rows))])


def guesses_from(outputs: Tensor, task: Task, names: Sequence[str]) -> list[Any]:
    """One for each evaluation row, in the form of its label."""
    if task.kind == "regression":
        return outputs[:, 0].tolist()
    # A cross-encoder's one output is the log-odds of the label 1.
    logits = F.pad(outputs, (len(names) - outputs.shape[1], 0))
    guesses = [names[at] for at in logits.argmax(1).tolist()]
    return grouped(guesses, map(len, task.eval.texts)) if task.kind == "tagging" else guesses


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


def student_scores(shape: TaskShape, tests: Tests, own: Tensor, theirs: Tensor) -> dict[str, float]:
    """From a model's outputs for the tests' rows, and its teacher's."""
    task, found = tests.task, {}
    if task and shape.kind == "embedding":  # The rows are each pair's first text and its second.
        for name, other in {task.metric: own, f"{task.metric}_with_teachers_index": theirs}.items():
            cosines = F.cosine_similarity(own[::2], other[1::2])
            found[name] = measure(task, cosines.tolist())[task.metric]
    elif task:
        found[task.metric] = measure(task, guesses_from(own, task, tests.names))[task.metric]
    return found | _agreement(shape, tests, own, theirs)


def _agreement(shape: TaskShape, tests: Tests, own: Tensor, theirs: Tensor) -> dict[str, float]:
    if shape.kind == "embedding":
        return {"cosine_with_teacher": float(F.cosine_similarity(own, theirs).mean())}
    if shape.kind in ("scores", "odds"):
        each = [score_metrics(a.tolist(), b.tolist()) for a, b in zip(theirs.T, own.T, strict=True)]
        return {"spearman_with_teacher": sum(one["spearman"] for one in each) / len(each)}
    if shape.kind == "tags" and marks_entities(Counter(tests.names)):
        sizes = [len(row.marked) for row in tests.rows]
        tags = ([tests.names[at] for at in each.argmax(1).tolist()] for each in (theirs, own))
        return {"f1_with_teacher": entity_metrics(*(grouped(each, sizes) for each in tags))["f1"]}
    return {"agreement_with_teacher": float((own.argmax(1) == theirs.argmax(1)).float().mean())}

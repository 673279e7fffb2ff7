"""Whether fine-tuning can go on from a head that a model already has."""

import re
import shlex

from codistill.checkpoint.loading import SavedModel
from codistill.errors import InputError, abridged
from codistill.finetuning.tasks import Task

_NEW_HEAD = "pass --new_head to replace its head with an untrained one"
_PRETRAINING = re.compile(r"pooler\.|^nsp\.|seq_relationship|sop_classifier|_predictions\.")


def check_head(saved: SavedModel, task: Task) -> None:
    """Refuse a task that would lose the model's head."""
    if saved.task_head:
        own_labels(saved, task)
    elif modules := saved.source_files.learnt_modules:
        raise InputError(
            f"{saved.origin} ends in the sentence-transformers module {modules[-1]}, whose weights "
            f"a classifier cannot keep; {_NEW_HEAD}"
        )


def left_behind(saved: SavedModel) -> list[str]:
    """What a classifier has no place for, apart from heads: modules and unknown weights."""
    known = saved.task_head.names if saved.task_head else []
    weights = [
        name
        for name, weight in saved.left_over(saved.config).items()
        if weight.is_floating_point() and name not in known and not _PRETRAINING.search(name)
    ]
    return saved.source_files.modules + weights


def own_labels(saved: SavedModel, task: Task, remedy: str = _NEW_HEAD) -> list[str]:
    """The task's names for the classes of the model's head, in the model's order."""
    head, problem = saved.task_head, saved.source_files.config.get("problem_type")
    assert head is not None
    if problem == "multi_label_classification":
        raise InputError(f"{saved.origin} gives a row several labels, and not one; {remedy}")
    unit = "Token" if task.kind == "tagging" else "Sequence"
    if head.purpose == f"For{unit}Classification":
        if names := _matched(head.labels, task, problem):
            return names
        if task.label_names == _numbers(len(head.labels)):
            naming = f"--label_names {shlex.join(head.labels)}"
            remedy = f"if the numbers stand for the model's labels, pass {naming}. If not, {remedy}"
    labels = "" if task.kind == "regression" else f" with the labels {abridged(task.label_names)}"
    raise InputError(f"{saved.origin} is {head}, but this task is {task.kind}{labels}; {remedy}")


def unusual_head(saved: SavedModel) -> InputError:
    return InputError(
        f"the head of {saved.origin} does not have the layers or the number of labels that its "
        f"config.json states; {_NEW_HEAD}"
    )


def _matched(own: list[str], task: Task, problem: str | None) -> list[str] | None:
    theirs = task.label_names
    if task.kind == "regression":
        return theirs if len(own) == 1 else None
    if len(own) == 1:  # A cross-encoder learns its score from the labels 0 and 1.
        return theirs if theirs == _numbers(2) and problem != "regression" else None
    if theirs == _numbers(len(own)) and own == [f"LABEL_{number}" for number in theirs]:
        return theirs
    # The task may lack some of the model's labels, and may write them in another case.
    spelling = {name.casefold(): name for name in theirs if name not in own}
    names = [name if name in theirs else spelling.get(name.casefold(), name) for name in own]
    return names if set(theirs) <= set(names) else None


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]

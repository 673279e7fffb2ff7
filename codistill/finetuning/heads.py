"""Giving a model the head that a task needs, and describing that head to transformers."""

import dataclasses
import json
from typing import Any

from codistill.checkpoint.huggingface import match_weights
from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.source import SourceFiles
from codistill.finetuning.own_head import unusual_head
from codistill.finetuning.rows import for_split_words
from codistill.finetuning.tasks import Task
from codistill.models.build import build_meta_model
from codistill.models.families import ModernConfig, TaskShape

_PROBLEMS = {"regression": "regression", "classification": "single_label_classification"}


def with_head_for(task: Task, saved: SavedModel) -> SavedModel:
    """Its own head, if it has one. A new one's layers start from any that pretraining has left."""
    if saved.task_head:
        shape, values = saved.own_task(), saved.source_files.config
        shape = shape._replace(kind="scores") if task.kind == "regression" else shape
    else:
        shape, values = _new_head(task, saved)
    source = SourceFiles({"config.json": json.dumps(values).encode()})
    model = dataclasses.replace(saved, source_files=source).with_task(shape)
    blank = build_meta_model(model.config).state_dict()
    weights = {k: v for k, v in model.weights.items() if k in blank and v.shape == blank[k].shape}
    if match_weights(weights, model.config, saved.origin)[1] and saved.task_head:
        raise unusual_head(saved)
    if model.vocabulary and task.kind == "tagging":
        model = dataclasses.replace(model, vocabulary=for_split_words(model.vocabulary))
    return dataclasses.replace(model, weights=weights, pick=None)


def _new_head(task: Task, saved: SavedModel) -> tuple[TaskShape, dict[str, Any]]:
    """With what transformers' config needs, to build the same head."""
    shape, names = TaskShape("classes", len(task.label_names)), task.label_names
    if task.kind != "classification":
        shape = shape._replace(kind="tags" if task.kind == "tagging" else "scores")
    values = {
        "model_type": saved.config.model_type,
        "architectures": [saved.config.class_for(shape.purpose)],
        "problem_type": _PROBLEMS.get(task.kind),
        "id2label": dict(enumerate(names)),
        "label2id": {name: at for at, name in enumerate(names)},
    }
    if isinstance(saved.config, ModernConfig):  # Nothing has taught its first token to sum up.
        return shape._replace(pooling=("mean",)), values | {"classifier_pooling": "mean"}
    return shape, values

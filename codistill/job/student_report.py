"""The table with which `codistill distill` ends: each model's scores, size and latency."""

import json
import statistics
import time
from collections.abc import Sequence
from contextlib import closing

import torch
from torch import Tensor

from codistill.checkpoint.card import Scores, public_name
from codistill.checkpoint.loading import SavedModel
from codistill.data.loader import Request
from codistill.distributed.teams import accelerator
from codistill.eval.held_out import evaluate
from codistill.finetuning.measuring import predict, student_scores
from codistill.losses.logits import row_chunks
from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.ops import best_ops, choose_ops
from codistill.spec.run import RunSpec
from codistill.spec.teacher import open_teacher
from codistill.storage.store import Store

FORMAT_VERSION = 1
RESULTS = "results.json"
_TIMED_ROWS = 31


def model_names(spec: RunSpec) -> list[str]:
    """By layers and width, and by team too where those are the same."""
    names = [f"{each.num_hidden_layers}x{each.hidden_size}" for each in spec.models.configs]
    return [name + f"-{team}" * (names.count(name) > 1) for team, name in enumerate(names)]


def report(spec: RunSpec, students: Sequence[SavedModel]) -> list[Scores]:
    """Print the table and write it to the run. The students are measured as they are exported."""
    assert spec.teacher is not None
    choose_ops(device := accelerator(), best_ops(device))
    saved = [each.with_task(each.own_task()) if spec.config.has_task else each for each in students]
    saved.insert(0, open_teacher(spec.teacher, spec.config))
    models = [each.model(needs_head=False).to(device) for each in saved]
    scores, tests = _scores(spec, models), spec.data.tests
    on = public_name(tests.task.eval.path) if tests and tests.task else "held-out text"

    rows = {}
    for name, model, own, seconds in zip(
        ["teacher", *model_names(spec)], models, scores, _latencies(spec, models), strict=True
    ):
        size = sum(weight.numel() for weight in model.parameters())
        rows[name] = own | {"parameters": size, "milliseconds": round(1000 * seconds, 2)}
    results = {"format": FORMAT_VERSION, "on": on, "models": rows}
    Store(spec.config.checkpoint.output).write(RESULTS, json.dumps(results, indent=2).encode())
    print(f"\nOn {on}, with the median time for one row on {device}:\n{_table(rows)}\n", flush=True)
    return [Scores(own, on) for own in scores[1:]]


def _scores(spec: RunSpec, models: Sequence[Bert]) -> list[dict[str, float]]:
    if (shape := models[0].config.task) and (tests := spec.data.tests) and tests.rows:
        outputs = [predict(model, tests.rows) for model in models]
        return [student_scores(shape, tests, own, outputs[0]) for own in outputs]
    if not spec.held_out:
        return [{} for _ in models]
    guesses = [_best_tokens(spec, model) for model in models]
    return [
        {
            "loss": evaluate(model, spec.held_out, "fp32")["eval_mlm_loss"],
            "agreement_with_teacher": float((own == guesses[0]).float().mean()),
        }
        for model, own in zip(models, guesses, strict=True)
    ]


@torch.no_grad()
def _best_tokens(spec: RunSpec, model: Bert) -> Tensor:
    every = (model(Batch.pack(*rows).to(accelerator()))["mlm"] for rows in spec.held_out)
    return torch.cat([logits[chunk].argmax(1) for logits in every for chunk in row_chunks(logits)])


@torch.no_grad()
def _latencies(spec: RunSpec, models: Sequence[Bert]) -> list[float]:
    """The models take turns, so that all meet the same noise."""
    times: list[list[float]] = [[] for _ in models]
    with closing(spec.samples()) as samples:
        rows = samples.read(Request(0, 0, _TIMED_ROWS))
    for at in range(_TIMED_ROWS):
        batch = Batch.pack(*rows.take(slice(at, at + 1))).to(accelerator())
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model(batch)[model.heads[0]][:].cpu()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def _table(rows: dict[str, dict[str, float]]) -> str:
    forms = {"parameters": "{:,}", "milliseconds": "{:.1f}"}
    lines = [["model", *(key.replace("_", " ") for key in rows["teacher"])]]
    for name, row in rows.items():
        lines.append([name, *(forms.get(key, "{:.4f}").format(row[key]) for key in row)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

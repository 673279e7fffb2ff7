"""Running every model on every task from every seed, and keeping each result as it comes."""

import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch

from codistill.checkpoint.loading import SavedModel
from codistill.data.seeds import derive_seed
from codistill.distributed.config import RuntimeConfig
from codistill.distributed.runtime import configure_runtime
from codistill.distributed.teams import accelerator
from codistill.errors import Diverged, InputError, logger
from codistill.eval.progress import Progress
from codistill.experiments.minimal_pairs import MinimalPairs, judge
from codistill.experiments.scores import FORMAT_VERSION, SCORES, Scores, TaskSummary, Trial
from codistill.experiments.suite import Suite
from codistill.finetuning.config import FinetuneConfig
from codistill.finetuning.measuring import baseline, measure
from codistill.finetuning.tasks import Task
from codistill.job.finetune import Finetuner, vocabulary_of
from codistill.models.build import build_model
from codistill.models.digest import digest
from codistill.options.fields import values
from codistill.storage.files import read_json
from codistill.storage.local import lock, write_json

Entrant = Callable[[int], SavedModel]
"""The model to start from, for a seed."""

_TRIALS = "trials"


def build_finetuner(saved: SavedModel, config: FinetuneConfig) -> Finetuner:
    vocabulary_of(saved)
    configure_runtime(RuntimeConfig(), device := accelerator())
    return Finetuner(saved, config, device)


def entrants(models: Mapping[str, SavedModel], floors: bool) -> dict[str, Entrant]:
    """With `floors`, each distinct architecture and tokenizer also starts from random weights."""

    def untrained(saved: SavedModel, seed: int) -> SavedModel:
        torch.manual_seed(derive_seed(seed, "random weights"))
        return SavedModel(
            saved.origin, saved.config, build_model(saved.config).state_dict(), saved.vocabulary
        )

    found: dict[str, Entrant] = {}
    kinds: dict[str, str] = {}
    for name, saved in models.items():
        found[name] = partial(lambda saved, seed: saved, saved)
        kinds.setdefault(_architecture_digest(saved), name)
    for name in kinds.values() if floors else ():
        found[f"Random weights, like {name}"] = partial(untrained, models[name])
    return found


def check_folder(folder: Path) -> None:
    """Nothing but earlier scores may be overwritten."""
    if (folder / SCORES).exists():
        Scores.open(folder / SCORES)
    elif any(path.name != _TRIALS for path in folder.glob("[!.]*")):
        raise InputError(f"{folder} holds other files than scores; choose another --output_dir")


def score(
    models: Mapping[str, Entrant],
    suite: Suite,
    seeds: Sequence[int],
    config: FinetuneConfig,
    folder: Path,
) -> Scores:
    """A trial is reused if its weights, rows, settings and seed are all the same."""
    check_folder(folder)
    seeds, notes = list(dict.fromkeys(seeds)), Progress("")
    summaries = {name: _summary(task) for name, task in suite.items()}
    scores = Scores(values(config) | {"seeds": seeds}, summaries, {name: {} for name in models})
    task_digests = {name: _task_digest(task) for name, task in suite.items()}
    for name, summary in summaries.items():
        notes.note(f"{name}: {summary.about}")
    with lock(folder / _TRIALS / "lock", f"another job is writing {folder}; wait for it to end"):
        done: set[tuple[str, str, str]] = set()
        for number, (seed, model) in enumerate(product(seeds, models), 1):
            finetuner = build_finetuner(models[model](seed), config)
            model_digest = _model_digest(finetuner.saved)
            for name, task in suite.items():
                method = _method(finetuner, task, seed)
                key = _digest([FORMAT_VERSION, model_digest, task_digests[name], method])
                if (model, name, key) in done:  # Minimal pairs do not depend on the seed.
                    continue
                done.add((model, name, key))
                title = f"[{number}/{len(seeds) * len(models)}] {model}, seed {seed}, {name}"
                trial = _stored(path := folder / _TRIALS / f"{key}.json")
                if not trial or not (trial.failure or task.metric in trial.metrics):
                    trial = _run(finetuner, task, seed, Progress(title, verbose=False))
                    write_json(path, {"format": FORMAT_VERSION, **dataclasses.asdict(trial)})
                    result = trial.failure or f"{trial.metrics[task.metric]:.1%} {task.metric}"
                    notes.note(f"{title}: {result}")
                scores.models[model].setdefault(name, []).append(trial)
                scores.save(folder / SCORES)
        _draw(scores, folder)
    return scores


def _method(finetuner: Finetuner, task: Task | MinimalPairs, seed: int) -> Any:
    if not isinstance(task, Task):
        return finetuner.max_length
    settings = values(finetuner.config)
    del settings["new_head"]  # It makes no difference to most models.
    head = finetuner.start(task).task_head
    return [settings, seed, head.labels] if head else [settings, seed]


def _run(finetuner: Finetuner, task: Task | MinimalPairs, seed: int, progress: Progress) -> Trial:
    start, metrics = time.process_time(), {}
    try:
        if isinstance(task, Task):
            metrics = measure(task, finetuner.predict(finetuner.train(task, seed, progress), task))
        else:
            metrics = judge(finetuner, task, progress)
        failure = None if metrics else "no masked-LM head"
    except Diverged as error:
        logger.warning(str(error))
        failure = "diverged"
    seconds = round(time.process_time() - start, 2)
    return Trial(seed if isinstance(task, Task) else None, metrics, seconds, failure)


def _stored(path: Path) -> Trial | None:
    """A damaged result is made again."""
    try:
        return Trial(**{key: value for key, value in read_json(path).items() if key != "format"})
    except (InputError, TypeError):
        return None


def _draw(scores: Scores, folder: Path) -> None:
    if find_spec("matplotlib") is None:
        logger.warning("no page is drawn, since that needs codistill's 'report' extra")
        return
    from codistill.experiments.report.scores import scores_page

    scores_page(folder.resolve().name, scores).write(folder)


def _summary(task: Task | MinimalPairs) -> TaskSummary:
    if isinstance(task, MinimalPairs):
        return TaskSummary(task.metric, 0.5, task.describe())
    files = f"{task.train.path.name} and {task.eval.path.name}"
    return TaskSummary(task.metric, baseline(task), f"{task.describe()}, from {files}")


def _digest(value: Any) -> str:
    return digest([json.dumps(value)])[:32]


def _task_digest(task: Task | MinimalPairs) -> str:
    if isinstance(task, MinimalPairs):
        return _digest(task.paradigms)
    rows = [(split.texts, split.labels) for split in (task.train, task.eval)]
    return _digest([task.kind, task.label_names, rows])


def _architecture_digest(saved: SavedModel) -> str:
    return _digest([saved.config.to_json(), vocabulary_of(saved).model_tokenizer().to_str()])


def _model_digest(saved: SavedModel) -> str:
    weights = (saved.weights[name] for name in sorted(saved.weights))
    floats = digest(each for each in weights if each.is_floating_point())
    return _digest([_architecture_digest(saved), floats])

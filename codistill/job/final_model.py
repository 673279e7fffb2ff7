"""The `model` folder in which a run on `--text`, or one of `distill`, leaves its models."""

from functools import cache
from pathlib import Path

from codistill.checkpoint.card import Scores
from codistill.checkpoint.export import export
from codistill.checkpoint.loading import open_model
from codistill.checkpoint.search import candidates
from codistill.config import TrainConfig
from codistill.config.distill import DistillRunConfig
from codistill.errors import InputError
from codistill.job.student_report import RESULTS, model_names, report
from codistill.options.fields import values
from codistill.spec.run import RunSpec
from codistill.storage.outputs import holds, move_aside
from codistill.storage.store import Store
from codistill.storage.urls import Location, location

_FOLDER = "model"
_INPUTS = (
    *("init_checkpoint", "teacher", "tokenizer", "vocab_file", "config_file", "eval_dir"),
    *("train_file", "eval_file"),
)


def exports(config: TrainConfig) -> bool:
    wanted = bool(config.data.text) or isinstance(config, DistillRunConfig)
    return wanted and not config.checkpoint.skip_checkpoint


def check_export_place(config: TrainConfig) -> None:
    """Only a run's own export may make way for its next, and not while the job reads from it."""
    place, given = config.checkpoint.output / _FOLDER, values(config)
    inputs = [(name, given.get(name)) for name in _INPUTS] + [("text", p) for p in config.data.text]
    for name, source in inputs:
        if source and f"{_whole_name(location(str(source)))}/".startswith(f"{_whole_name(place)}/"):
            raise InputError(
                f"--{name} {source} is where this run would leave its model; "
                "choose another --output_dir"
            )
    if candidates(config.checkpoint.output_dir):
        return
    if Store(place).list():
        raise InputError(
            f"{place} holds files that are not this run's; choose another --output_dir"
        )
    if isinstance(config, DistillRunConfig) and Store(run := config.checkpoint.output).exists(
        RESULTS
    ):
        raise InputError(f"{run / RESULTS} is not this run's; choose another --output_dir")


def _whole_name(place: Location) -> str:
    return str(place.resolve() if isinstance(place, Path) else place)


def set_export_aside(config: TrainConfig) -> None:
    """A run that goes further will export again."""
    if aside := move_aside(config.checkpoint.output / _FOLDER):
        print(f"moved the earlier export to {aside}", flush=True)


def export_once(spec: RunSpec) -> None:
    """A family has a subfolder for each model. Of other teams, the best stands for all."""
    config, run = spec.config, spec.config.checkpoint.output
    names = model_names(spec) if config.distill.family else [""]
    models = cache(lambda team: open_model(str(run), team if config.distill.family else None))
    scores: list[list[Scores]] = [[] for _ in names]
    if isinstance(config, DistillRunConfig):
        scores = [[each] for each in report(spec, list(map(models, range(len(names)))))]
    for team, name in enumerate(names):
        place = run / _FOLDER / name if name else run / _FOLDER
        if not holds(place, "config.json", "model.safetensors"):
            export(models(team), place, *scores[team])
            if not config.has_task:  # A task's students are not chosen among.
                print(f"exported the best model: {models(team).pick}", flush=True)
        print(f"{place} holds the model, for transformers' from_pretrained", flush=True)

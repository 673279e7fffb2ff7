"""The commands as Python functions."""

import inspect
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, Unpack

from codistill.api.keywords import (
    DistillFlags,
    FinetuneFlags,
    Paths,
    PrepareFlags,
    StrPath,
    TrainFlags,
)
from codistill.api.process import run_command
from codistill.cli import export as export_command
from codistill.cli import finetune as finetune_command
from codistill.config import TrainConfig
from codistill.config.distill import DistillRunConfig
from codistill.data.prepare.config import PrepareConfig
from codistill.errors import InputError, did_you_mean
from codistill.metrics.jsonl import metrics_files, rows_until
from codistill.options.fields import fields, value_type
from codistill.storage.copies import local_copy
from codistill.storage.files import read_json
from codistill.storage.store import Store
from codistill.storage.urls import location

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Run:
    """A run's folder or URL. `train` returns one, and `Run(folder)` opens an earlier one.

    It can be given wherever a path can, such as `init_checkpoint` or `finetune`'s model.
    """

    output_dir: str | os.PathLike[str]

    def __fspath__(self) -> str:
        return os.fspath(self.output_dir)

    def metrics(self, team: int | None = None) -> list[dict[str, Any]]:
        """The rows of one team's metrics file, or of each team's in turn."""
        files = metrics_files(local_copy(location(os.fspath(self)), ["metrics.*.jsonl"]))
        if not files or (team is not None and team not in files):
            whose = "" if team is None else f" of team {team}"
            raise InputError(f"{os.fspath(self)} holds no metrics{whose}")
        chosen = files.values() if team is None else [files[team]]
        return [row for path in chosen for row in rows_until(path, 1 << 63)]

    def results(self) -> dict[str, dict[str, float]]:
        """The table with which `distill` ended: the teacher's row, and then each student's."""
        if found := Store(location(os.fspath(self))).read_json("results.json"):
            return found["models"]
        raise InputError(f"{os.fspath(self)} is not a finished run of distill")

    def export(
        self,
        output_dir: str | os.PathLike[str],
        *,
        team: int | None = None,
        step: int | None = None,
        format: Literal["transformers", "onnx"] | None = None,
        int8: bool | None = None,
    ) -> Path | str:
        """Write a folder that transformers loads, from the best team and step by default."""
        flags = {"model": self, "output_dir": output_dir, "team": team, "step": step}
        return _call("export", export_command.Config, flags | {"format": format, "int8": int8})


def _takes(config: type, types: type) -> Callable[[Function], Function]:
    """List the flags in the function's signature, where `help` and notebooks look for them."""

    def listed(function: Function) -> Function:
        signature, known = inspect.signature(function), fields(config)
        parameters = list(signature.parameters.values())[:-1]
        for name, kind in typing.get_type_hints(types).items():
            needed = known[name].default is MISSING
            default = inspect.Parameter.empty if needed else known[name].default
            how = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, how, default=default, annotation=kind))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return listed


@_takes(PrepareConfig, PrepareFlags)
def prepare(text: Paths, **flags: Unpack[PrepareFlags]) -> Path | str:
    """Do what `codistill prepare` does, and return the folder of shards. A URL is a string.

    The keywords are the command's flags, and are treated as `train` treats its own.
    """
    return _call("prepare", PrepareConfig, {"text": text, **flags})


@_takes(TrainConfig, TrainFlags)
def train(**flags: Unpack[TrainFlags]) -> Run:
    """Do what `codistill train` does, and return the run. The same call again resumes it.

        run = codistill.train(input_file="shards", recipe="quickstart", output_dir="run")
        print(run.metrics(team=0)[-1])
        run.export("model")

    The keywords are the command's flags. A switch takes True or False, several values go in a
    list, and None leaves a flag out. The job has processes of its own, one for each rank, and
    what they print appears here.

    Where the command would exit with status 2, as it does for bad input, this raises a
    `ValueError` with the same message. Any other failure is a `RuntimeError`. On an interrupt
    the job saves a snapshot before `KeyboardInterrupt` is raised. A second one ends it at once.
    """
    return Run(_call("train", TrainConfig, flags))


@_takes(DistillRunConfig, DistillFlags)
def distill(teacher: StrPath, **flags: Unpack[DistillFlags]) -> Run:
    """Do what `codistill distill` does, and return the run. The same call again resumes it.

        run = codistill.distill("my/classifier", num_layers=2, text="texts", output_dir="run")
        print(run.results())

    The keywords are the command's flags, and are treated as `train` treats its own.
    """
    return Run(_call("distill", DistillRunConfig, {"teacher": teacher, **flags}))


@_takes(finetune_command.Config, FinetuneFlags)
def finetune(model: StrPath, **flags: Unpack[FinetuneFlags]) -> dict[str, Any]:
    """Do what `codistill finetune` does, and return the metrics that it prints.

    The keywords are the command's flags, and are treated as `train` treats its own.
    """
    folder = _call("finetune", finetune_command.Config, {"model": model, **flags})
    return {k: v for k, v in read_json(Path(folder, "results.json")).items() if k != "format"}


def _call(command: str, config: type, flags: Mapping[str, Any]) -> Path | str:
    """Run a command, and return its output folder."""
    known, words = fields(config), []
    for name, value in flags.items():
        if name not in known:
            raise TypeError(f"{command}() has no argument {name}{did_you_mean(name, known)}")
        if value is not None:
            words += _words(name, known[name], value)
    run_command(command, words)
    output = location(os.fspath(flags["output_dir"]))
    return output.absolute() if isinstance(output, Path) else str(output)


def _words(name: str, field: Field, value: Any) -> list[str]:
    if value_type(field) is bool:
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        return [f"--{name}" if value else f"--no_{name}"]
    several = isinstance(value, Sequence) and not isinstance(value, str)
    texts = [_text(name, each) for each in (value if several else [value])]
    if "positional" in field.metadata:
        return [f"./{text}" if text.startswith("-") else text for text in texts]
    if name == "recipe" or "repeats" in field.metadata:
        return [f"--{name}={text}" for text in texts]
    if several and typing.get_origin(field.type) is tuple:
        return [f"--{name}", *texts]
    return [f"--{name}={','.join(texts)}"]


def _text(name: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} takes numbers, strings or paths, not a {type(value).__name__}")
    return str(value)

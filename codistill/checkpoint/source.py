"""What training does not use of the model that it starts from, but an export should keep."""

import dataclasses
import io
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from codistill.errors import InputError
from codistill.models.fallback_config import lasting_keys
from codistill.models.families import BertConfig
from codistill.storage.files import parse_text, read_json, read_text
from codistill.storage.hub import SENTENCE_FILES
from codistill.storage.local import atomic

SOURCE_FILE = "source.v1.zip"
"""In a snapshot."""
_CONFIG, _RECORD = "config.json", "start.json"
_OF_A_TASK = {"architectures", "id2label", "label2id", "num_labels", "problem_type"}
# transformers prefers these to the keys in which we write the same facts.
_RESPELT = {"layer_types", "rope_parameters"}


@dataclass(frozen=True)
class Start:
    """What a run knows of its first weights."""

    digest: str | None = None
    """That of the `--init_checkpoint`."""
    step: int | None = None
    """Its step, if it was a run."""
    untrained_heads: list[str] = field(default_factory=list)
    """The heads that no loss has reached. A snapshot's own weights for them mean nothing."""


@dataclass(frozen=True)
class SourceFiles:
    """The starting model's config and its sentence-transformers modules, by relative path."""

    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    weights: list[dict[str, Tensor]] = field(default_factory=list, repr=False)
    """In a snapshot, each team's starting weights that the run does not train."""
    start: Start = field(default_factory=Start)

    def __bool__(self) -> bool:
        return bool(self.files or any(self.weights) or self.start != Start())

    @property
    def config(self) -> dict[str, Any]:
        return self.json(_CONFIG)

    def json(self, name: str) -> Any:
        """What that file holds. One that is absent holds nothing."""
        return parse_text(self.files.get(name, b"{}").decode("utf-8-sig"), json.loads, Path(name))

    def module_weights(self, folder: str) -> dict[str, Tensor]:
        if content := self.files.get(f"{folder}/model.safetensors"):
            return safetensors.torch.load(content)
        content = self.files.get(f"{folder}/pytorch_model.bin")
        return torch.load(io.BytesIO(content), "cpu", weights_only=True) if content else {}

    @property
    def modules(self) -> list[str]:
        """Their folders, such as 1_Pooling."""
        return sorted({name.partition("/")[0] for name in self.files if "/" in name})

    @property
    def learnt_modules(self) -> list[str]:
        """The folders of the modules that have weights, such as 2_Dense."""
        paths = (Path(name) for name in self.files if name.endswith((".safetensors", ".bin")))
        return sorted({str(path.parent) for path in paths})

    def without_task(self) -> Self:
        """For a model that has lost its head, and so its class and its labels."""
        config = {key: value for key, value in self.config.items() if key not in _OF_A_TASK}
        return dataclasses.replace(self, files=self.files | {_CONFIG: json.dumps(config).encode()})

    def weights_of(self, team: int) -> dict[str, Tensor]:
        return self.weights[team] if self.weights else {}

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        paths = [path for pattern in SENTENCE_FILES for path in folder.glob(pattern)]
        for module in _module_folders(folder / "modules.json"):
            paths += [path for path in (folder / module).rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}
        return cls(files | {_CONFIG: json.dumps(read_json(folder / _CONFIG)).encode()})

    @classmethod
    def read(cls, snapshot: Path) -> Self:
        if not (snapshot / SOURCE_FILE).exists():
            return cls()
        with zipfile.ZipFile(snapshot / SOURCE_FILE) as archive:
            names = (_inside(name, snapshot / SOURCE_FILE) for name in archive.namelist())
            files = {name: archive.read(name) for name in names}
        weights: list[dict[str, Tensor]] = []
        while content := files.pop(_weights_name(len(weights)), None):
            weights.append(safetensors.torch.load(content))
        return cls(files, weights, Start(**json.loads(files.pop(_RECORD, b"{}"))))

    def write(self, snapshot: Path) -> None:
        files = self.files | {_RECORD: json.dumps(dataclasses.asdict(self.start)).encode()}
        for team, weights in enumerate(self.weights):
            files[_weights_name(team)] = safetensors.torch.save(weights)
        with atomic(snapshot / SOURCE_FILE) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), content)  # Undated, so repeatable.

    def other_keys(self, config: BertConfig) -> dict[str, Any]:
        """The keys of the source's config that `config` does not decide."""
        values = self.config
        if values.get("model_type", "bert") != config.model_type:
            return {}
        if not config.unpadded:  # It has every key of the model that it was read from.
            return {key: value for key, value in lasting_keys(values).items() if key in _OF_A_TASK}
        decided = {*config.json_fields(), *config.spelling, *_RESPELT}
        return {key: value for key, value in lasting_keys(values).items() if key not in decided}

    def export(self, folder: Path) -> None:
        """Write the modules beside an exported model."""
        for name in self.files.keys() - {_CONFIG}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic(folder / name) as scratch:
                scratch.write_bytes(self.files[name])


def _weights_name(team: int) -> str:
    return f"start.{team}.safetensors"


def _module_folders(listing: Path) -> list[str]:
    modules = parse_text(read_text(listing), json.loads, listing) if listing.exists() else []
    if not isinstance(modules, list) or not all(
        isinstance(module, dict) and isinstance(module.get("path"), str) for module in modules
    ):
        raise InputError(f"{listing} must be a list of modules, each with a path")
    return [_inside(module["path"], listing) for module in modules if Path(module["path"]).parts]


def _inside(name: str, origin: Path) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{origin} names {name}, which is outside the model's folder")
    return name

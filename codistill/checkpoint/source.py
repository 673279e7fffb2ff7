"""What training does not use of a Hugging Face folder, but an export should keep."""

import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from codistill.models.fallback_config import lasting_keys
from codistill.models.families import BertConfig
from codistill.storage.hub import SENTENCE_FILES
from codistill.storage.local import atomic
from codistill.utils.errors import InputError
from codistill.utils.files import parse_text, read_json, read_text

SOURCE_FILE = "source.v1.zip"
"""In a snapshot."""
_CONFIG = "config.json"
# transformers prefers these to the keys in which we write the same facts.
_RESPELT = {"layer_types", "rope_parameters"}


@dataclass(frozen=True)
class SourceFiles:
    """The starting model's config and its sentence-transformers modules, by relative path."""

    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    def __bool__(self) -> bool:
        return bool(self.files)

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
            return cls({name: archive.read(name) for name in names})

    def write(self, snapshot: Path) -> None:
        with atomic(snapshot / SOURCE_FILE) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, content in self.files.items():
                archive.writestr(zipfile.ZipInfo(name), content)  # Undated, so repeatable.

    def other_keys(self, config: BertConfig) -> dict[str, Any]:
        """The keys of the source's config that `config` does not decide."""
        values = json.loads(self.files.get(_CONFIG, b"{}"))
        if values.get("model_type", "bert") != config.model_type or not config.unpadded:
            return {}
        decided = {*config.json_fields(), *config.spelling, *_RESPELT}
        return {key: value for key, value in lasting_keys(values).items() if key not in decided}

    def export(self, folder: Path) -> None:
        """Write the modules beside an exported model."""
        for name in self.files.keys() - {_CONFIG}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic(folder / name) as scratch:
                scratch.write_bytes(self.files[name])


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

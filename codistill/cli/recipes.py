"""Recipes: TOML files of flags."""

import tomllib
import typing
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass
from pathlib import Path
from typing import Any, Self

from codistill.errors import InputError, did_you_mean
from codistill.options.fields import fields, from_text, value_type, withheld
from codistill.options.layers import Layer, Origin
from codistill.options.presets import find_preset, listed_paths
from codistill.storage.files import parse_text, read_text

TABLES = ("prepare", "phase2", "compare")


@dataclass(frozen=True)
class Recipe:
    path: Path
    is_preset: bool
    top: dict[str, Any]
    tables: dict[str, dict[str, Any]]

    @classmethod
    def open(cls, name: Path) -> Self:
        path = find_preset(name, ".toml", "--recipe")
        try:
            top = parse_text(read_text(path), tomllib.loads, path)
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}") from error
        for key, value in top.items():
            if isinstance(value, dict) and key not in TABLES:
                raise InputError(f"{path}: unknown table [{key}]; there are {', '.join(TABLES)}")
        tables = {key: top.pop(key) for key in TABLES if isinstance(top.get(key), dict)}
        return cls(path, not name.is_file(), top, tables)

    def layer(self, kind: type, table: str | None = None) -> Layer:
        """That of one table, or of the top level."""
        name = f"recipe {self.path.stem}" if self.is_preset else str(self.path)
        origin = Origin(f"[{table}] of {name}" if table else name, by_user=not self.is_preset)
        return Layer(origin, self.checked(kind, self.tables.get(table, {}) if table else self.top))

    def checked(self, kind: type, table: Mapping[str, Any]) -> dict[str, Any]:
        known = {k: v for k, v in fields(kind).items() if "positional" not in v.metadata}
        known = {name: field for name, field in known.items() if name not in withheld(kind)}
        values: dict[str, Any] = {}
        for key, value in table.items():
            if key not in known or key in ("recipe", "dialect"):
                raise InputError(f"{self.path}: unknown key {key}{did_you_mean(key, known)}")
            try:
                if typing.get_origin(known[key].type) is tuple:
                    each = value if isinstance(value, list) else [value]
                    values[key] = tuple(_value(known[key], one) for one in each)
                else:
                    values[key] = _value(known[key], value)
            except InputError as error:
                raise InputError(f"{self.path}: {key} {error}") from None
            except ValueError:  # Python will not print a number of thousands of digits.
                raise InputError(f"{self.path}: {key} is too long a number") from None
        for key in values.keys() & {"config_file", "vocab_file"}:
            values[key] = Path(",".join(str(self._beside(p)) for p in listed_paths(values[key])))
        return values

    def _beside(self, path: Path) -> Path:
        """A file that a recipe names may lie beside it."""
        return self.path.parent / path if (self.path.parent / path).is_file() else path


def open_recipes(typed: Layer) -> Sequence[Recipe]:
    return [Recipe.open(name) for name in typed.values.get("recipe", ())]


def _value(field: Field, value: Any) -> Any:
    switch = value_type(field) is bool
    if switch != isinstance(value, bool) or isinstance(value, list | dict):
        wanted = "true or false" if switch else "a number or a string"
        raise InputError(f"must be {wanted}, not a {type(value).__name__}")
    return value if switch else from_text(field, str(value))

"""Recipes: TOML files of flags."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from codistill.experiments.methods import Variant
from codistill.utils.errors import InputError, did_you_mean
from codistill.utils.files import parse_text, read_text
from codistill.utils.options import fields, from_text, value_type
from codistill.utils.presets import find_preset, listed_paths

TABLES = ("prepare", "phase2", "compare")


def expand_recipe(argv: Sequence[str], kind: type, tables: Mapping[str | None, bool]) -> list[str]:
    """Put the flags of any `--recipe` before `argv`, which therefore overrides them.

    `tables` names the parts of the file to check, in order, and says which to use. None is its
    top level.
    """
    recipes, rest = _recipes(argv)
    flags = []
    for path, parts in recipes:
        for table, used in tables.items():  # A slip in phase 2's table should stop phase 1.
            made = [_flag(key, value, kind, path) for key, value in parts.get(table, {}).items()]
            flags += made if used else []
    return flags + rest


def read_variants(argv: Sequence[str], kind: type) -> dict[str, Variant]:
    """The `[compare.NAME]` tables of any `--recipe`."""
    variants = {}
    for path, parts in _recipes(argv)[0]:
        for name, values in parts.get("compare", {}).items():
            if not isinstance(values, dict):
                raise InputError(f"{path}: {name} belongs in a table such as [compare.diloco]")
            method = values.pop("method", "")
            if not isinstance(method, str):
                raise InputError(f"{path}: {name}'s method must be a string")
            variants[name] = Variant(method, [_flag(*item, kind, path) for item in values.items()])
    return variants


def _recipes(argv: Sequence[str]) -> tuple[list[tuple[Path, dict[str | None, Any]]], list[str]]:
    """Each `--recipe` with its tables, and the other words."""
    recipes, rest = [], []
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == "--recipe":
            path = find_preset(Path(value if equals else next(words, "")), ".toml", "--recipe")
            recipes.append((path, _tables(path)))
        else:
            rest.append(word)
    return recipes, rest


def _tables(path: Path) -> dict[str | None, Any]:
    try:
        top = parse_text(read_text(path), tomllib.loads, path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    for key, value in top.items():
        if isinstance(value, dict) and key not in TABLES:
            raise InputError(f"{path}: unknown table [{key}]; there are {', '.join(TABLES)}")
    tables: dict[str | None, Any] = {None: top}
    return tables | {name: top.pop(name) for name in TABLES if isinstance(top.get(name), dict)}


def _flag(key: str, value: Any, kind: type, recipe: Path) -> str:
    known = {k: v for k, v in fields(kind).items() if "positional" not in v.metadata}
    if key not in known or key in ("recipe", "dialect"):
        raise InputError(f"{recipe}: unknown key {key}{did_you_mean(key, known)}")
    switch = value_type(known[key]) is bool
    if switch != isinstance(value, bool) or isinstance(value, list | dict):
        wanted = "true or false" if switch else "a number or a string"
        raise InputError(f"{recipe}: {key} must be {wanted}, not a {type(value).__name__}")
    if switch:
        return f"--{key}" if value else f"--no_{key}"
    try:
        from_text(known[key], str(value))
    except InputError as error:
        raise InputError(f"{recipe}: {key} {error}") from None
    except ValueError:  # Python will not print a number of thousands of digits.
        raise InputError(f"{recipe}: {key} is too long a number") from None
    # A file that a recipe names may lie beside it.
    if key in ("config_file", "vocab_file"):
        paths = listed_paths(Path(str(value)))
        value = ",".join(
            str(recipe.parent / p if (recipe.parent / p).is_file() else p) for p in paths
        )
    return f"--{key}={value}"

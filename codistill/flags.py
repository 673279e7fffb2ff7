"""Command-line flags, generated from frozen dataclasses so that each option has one home."""

import argparse
import dataclasses
import math
import operator
import reprlib
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from codistill.errors import InputError, abridged, did_you_mean
from codistill.storage import is_url

Options = TypeVar("Options")

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "more than"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "less than"),
}


# The limits of a number whose option states none: an int64, or a float32.
_WIDEST = {int: (1 << 63) - 1, float: 3e38}
SEED_LIMITS = {"least": -1e60, "most": 1e60}
# Giving one of these twice looks like a way to name several.
_INPUTS = ("--input_file", "--input_dir", "--eval_dir", "--test_file", "--teacher", "--vocab_file")


def option(help: str, default: Any = MISSING, **traits: Any) -> Any:
    """A dataclass field that is also a flag.

    `traits` may hold the bounds `least`, `above`, `most` and `below`; `positional`; and
    `section`, which starts a new heading in the help.
    """
    return dataclasses.field(default=default, metadata={"help": help, **traits})


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')} (see {self.prog} --help)")


def parse(kind: type[Options], argv: Sequence[str], prog: str, about: str | None) -> Options:
    parser, given, unknown = _read(kind, argv, prog, about)
    if unknown:
        word = unknown[0].partition("=")[0]
        flags = (f"--{name}" for name in fields(kind))
        parser.error(f"unknown argument {word}{did_you_mean(word, flags)}")
    return kind(**given)


def parse_known(
    kind: type[Options], argv: Sequence[str], prog: str, about: str | None
) -> tuple[Options, list[str]]:
    """The options, and the words that are not theirs."""
    _, given, unknown = _read(kind, argv, prog, about)
    return kind(**given), unknown


def overridden(argv: Sequence[str]) -> list[str]:
    """A notice for each input that a later flag of the same name replaces."""
    words = [part for word in argv for part in word.split("=", word.startswith("--"))]
    notes = []
    for flag in _INPUTS:
        values = [value for word, value in pairwise(words) if word == flag]
        if dropped := [value for value in values if value != values[-1]]:
            notes.append(f"only the last {flag} is used, so {abridged(dropped)} is left out")
    return notes


def as_flags(options: Any) -> list[str]:
    """The words that `parse` turns into these options."""
    changed = ((k, v) for k, v in vars(options).items() if v != fields(options)[k].default)
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in changed]


def _read(
    kind: type, argv: Sequence[str], prog: str, about: str | None
) -> tuple[Parser, dict[str, Any], list[str]]:
    parser = Parser(prog, description=about, allow_abbrev=False)
    section: Any = parser
    for field in fields(kind).values():
        if "section" in field.metadata:
            section = parser.add_argument_group(field.metadata["section"])
        _add(section, field)
    values, unknown = parser.parse_known_intermixed_args(argv)
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in vars(values).items()}
    return parser, given, unknown


def fields(kind: Any) -> dict[str, Field]:
    return {field.name: field for field in dataclasses.fields(kind)}


def value_type(field: Field) -> Any:
    """The field's type, without any `| None`."""
    optional = typing.get_origin(field.type) in (types.UnionType, typing.Union)
    return typing.get_args(field.type)[0] if optional else field.type


def _add(parser: argparse.ArgumentParser, field: Field) -> None:
    kind, name, default = value_type(field), field.name, field.default
    about = field.metadata["help"].replace("%", "%%")
    if default not in (MISSING, None, ()) and default is not False:
        about += f" (default: {default})"
    settings: dict[str, Any] = {"help": about, "default": argparse.SUPPRESS}
    if kind is bool:
        parser.add_argument(f"--{name}", action="store_true", **settings)
        settings["help"] = argparse.SUPPRESS  # The opposite, for overriding a recipe.
        parser.add_argument(f"--no_{name}", dest=name, action="store_false", **settings)
        return
    if typing.get_origin(kind) is tuple:
        kind, settings["nargs"] = typing.get_args(kind)[0], "+" if default is MISSING else "*"
    settings["type"] = converter(kind, field)
    if typing.get_origin(kind) is Literal:
        settings["choices"] = typing.get_args(kind)
    else:
        settings["metavar"] = {int: "N", float: "X", Path: "PATH"}.get(kind, name.upper())
    if field.metadata.get("positional"):
        settings["metavar"] = name.upper()
        parser.add_argument(name, **settings)
    else:
        parser.add_argument(f"--{name}", required=default is MISSING, **settings)


def converter(kind: Any, field: Field) -> Callable[[str], Any]:
    """From a flag's text to its value, or to an ArgumentTypeError that says what it must be."""

    def convert(text: str) -> Any:
        if typing.get_origin(kind) is Literal and text not in (choices := typing.get_args(kind)):
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, not {text!r}")
        if kind is Path and is_url(text):
            raise argparse.ArgumentTypeError(f"must be a local or mounted path, not the URL {text}")
        if kind not in (int, float):
            return Path(text).expanduser() if kind is Path else text
        value = number(text, whole=kind is int)
        for bound, limit in limits(field, kind).items():
            holds, words = _BOUNDS[bound]
            if not holds(value, limit):
                raise argparse.ArgumentTypeError(f"must be {words} {limit:,}, not {text}")
        return value

    return convert


def limits(field: Field, kind: type) -> dict[str, float]:
    """The bounds on a number, by the names that `option` takes."""
    stated = {bound: field.metadata[bound] for bound in _BOUNDS if bound in field.metadata}
    lower = {} if stated.keys() & {"least", "above"} else {"least": -_WIDEST[kind]}
    upper = {} if stated.keys() & {"most", "below"} else {"most": _WIDEST[kind]}
    return lower | stated | upper


def number(text: str, whole: bool = False) -> float:
    """Older trainers take step counts as floats, so 1e3 and 1000.0 are whole numbers too."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (whole and not value.is_integer()):
        raise argparse.ArgumentTypeError(
            f"must be a {'whole ' * whole}number, not {reprlib.repr(text)}"
        )
    if whole:
        return int(text) if text.lstrip("-").isdigit() else int(value)
    return value

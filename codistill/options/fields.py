"""Configs: frozen dataclasses whose fields are options, or are smaller configs.

However they nest, every option has one flat name. Flags, recipes and snapshots use that name.
"""

import dataclasses
import math
import operator
import reprlib
import types
import typing
from collections.abc import Callable, Mapping, Set
from dataclasses import MISSING, Field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from codistill.errors import InputError
from codistill.storage.urls import URL, is_url, location

Config = TypeVar("Config")

BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "more than"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "less than"),
}
SEED_LIMITS = {"least": -1e60, "most": 1e60}
_WIDEST = {int: (1 << 63) - 1, float: 3e38}  # For an option that states no limit of its own.


MOST_STEPS = 10**12


class Condition(NamedTuple):
    """When an option applies."""

    holds: Callable[[Any], object]
    """It takes all the command's values, as attributes under their flat names."""
    words: str
    """They complete "it applies only", as in "with --teacher"."""


def option(help: str, default: Any = MISSING, **traits: Any) -> Any:
    """A field that is also a flag.

    `traits` may hold any of `BOUNDS`, and these:

        flag        Its flat name, if that is not the field's.
        aliases     From other spellings of a choice to the stored one.
        positional  It has no flag.
        repeats     A second use of the flag adds to the first.
        joins       Its one path may be given as several words, which commas then join.
        common      It is in the short help.
        when        A `Condition`. Where it does not hold, a value is dropped with a notice.
        needs       The same, but a value on the command line is refused.
        replaces    The options whose values in earlier layers it overrides too.
        kept        Though it is `free`, a resumed run keeps it unless told otherwise.
        removed     Only a run that began with it takes it. Its help says what to do instead.
    """
    return dataclasses.field(default=default, metadata={"help": help, **traits})


free = partial(option, free=True)
"""An option that a resumed run may change. It does not alter what is learnt, or it only names a
file, whose contents are compared instead."""


def members(kind: Any) -> list[Field]:
    """A config's own options and its parts."""
    return [each for each in dataclasses.fields(kind) if is_part(each) or "help" in each.metadata]


def fields(kind: Any) -> dict[str, Field]:
    """Every option of a config, by its flat name."""
    found: dict[str, Any] = {}
    for field in members(kind):
        found |= fields(field.type) if is_part(field) else {flat_name(field): field}
    return found


def offered(kind: Any) -> dict[str, Field]:
    """The options that a new run may take."""
    known = (item for item in fields(kind).items() if item[0] not in withheld(kind))
    return {name: field for name, field in known if "removed" not in field.metadata}


def withheld(kind: Any) -> Set[str]:
    """The options that a config has from its parts, but that its command does not take."""
    return getattr(kind, "withheld", frozenset())


def values(config: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in members(config):
        value = getattr(config, field.name)
        found |= values(value) if is_part(field) else {flat_name(field): value}
    return found


def build(kind: type[Config], given: Mapping[str, Any]) -> Config:
    """A config from values under their flat names."""
    arguments = {}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if is_part(field):
            arguments[field.name] = build(field.type, given)  # type: ignore[arg-type]
        elif flat_name(field) in given:
            arguments[field.name] = given[flat_name(field)]
    return kind(**arguments)


def replace(config: Config, **changes: Any) -> Config:
    assert changes.keys() <= fields(config).keys(), changes
    return build(type(config), vars(config) | values(config) | changes)


def changed(config: Any) -> dict[str, Any]:
    """The values that are not their defaults."""
    known = fields(config)
    return {name: value for name, value in values(config).items() if value != known[name].default}


def is_part(field: Field) -> bool:
    return dataclasses.is_dataclass(field.type)


def flat_name(field: Field) -> str:
    return field.metadata.get("flag", field.name)


def value_type(field: Field) -> Any:
    """The type of one value, without any `| None` or `tuple[...]`. A `Location`'s is `URL`."""
    kind: Any = field.type
    while typing.get_origin(kind) in (types.UnionType, typing.Union, tuple):
        kind = typing.get_args(kind)[0]
    return kind


def choices(field: Field) -> list[str]:
    kind = value_type(field)
    stored = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
    return [*stored, *field.metadata.get("aliases", ())]


def takes_auto(field: Field) -> bool:
    """Whether the word auto may stand for the option's number."""
    return Literal["auto"] in typing.get_args(field.type)


def limits(field: Field) -> dict[str, float]:
    if (widest := _WIDEST.get(value_type(field))) is None:
        return {}
    stated = {bound: field.metadata[bound] for bound in BOUNDS if bound in field.metadata}
    lower = {} if stated.keys() & {"least", "above"} else {"least": -widest}
    return lower | stated | ({} if stated.keys() & {"most", "below"} else {"most": widest})


def checked(field: Field, value: Any) -> Any:
    """The value as it is stored, or an error that says what it must be."""
    if (known := choices(field)) and value not in known:
        raise InputError(f"must be one of {', '.join(known)}, not {value!r}")
    for bound, limit in limits(field).items():
        if not BOUNDS[bound][0](value, limit):
            raise InputError(f"must be {BOUNDS[bound][1]} {limit:,}, not {reprlib.repr(value)}")
    return field.metadata.get("aliases", {}).get(value, value)


def from_text(field: Field, text: str) -> Any:
    kind = value_type(field)
    if kind is Path and is_url(text):
        raise InputError(f"must be a local or mounted path, not the URL {location(text)}")
    if kind in (Path, URL) and not text:  # As an unset variable gives. `Path` would make it ".".
        raise InputError("must not be empty")
    if kind in (Path, URL):
        return location(text)
    if text == "auto" and takes_auto(field):
        return text
    for name in filter(is_url, map(str.strip, text.split(","))):
        location(name)  # Where text may name URLs, they must not hold credentials either.
    return checked(field, number(text, whole=kind is int) if kind in _WIDEST else text)


def number(text: str, whole: bool = False) -> float:
    """Older trainers take step counts as floats, so 1e3 and 1000.0 are whole numbers too."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (whole and not value.is_integer()):
        raise InputError(f"must be a {'whole ' * whole}number, not {reprlib.repr(text)}")
    if whole:
        return int(text) if text.lstrip("-").isdigit() else int(value)
    return value

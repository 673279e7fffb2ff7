"""Settings in layers. A later layer wins, and every value remembers who chose it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING
from types import SimpleNamespace
from typing import Any, NamedTuple

from codistill.errors import InputError
from codistill.options.fields import Condition, fields


class Origin(NamedTuple):
    name: str
    by_user: bool = False
    """Whether the user wrote the value. A preset's values are ours."""

    def refer(self, option: str) -> str:
        """The option as the user would find it."""
        return f"--{option}" if self == COMMAND_LINE else f"{option} in {self.name}"


DEFAULT = Origin("the default")
COMMAND_LINE = Origin("the command line", by_user=True)


class Layer(NamedTuple):
    origin: Origin
    values: Mapping[str, Any]


class Settings:
    """The values that the layers give for a kind of config, in the order of their giving."""

    def __init__(self, kind: type, layers: Iterable[Layer] = ()) -> None:
        self.fields = fields(kind)
        self.values: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}
        for layer in layers:
            self.add(layer)

    def add(self, layer: Layer) -> None:
        for name in layer.values:
            self.remove(name, *self.fields[name].metadata.get("replaces", ()))
        self.values |= layer.values
        self.origins |= dict.fromkeys(layer.values, layer.origin)

    def remove(self, *names: str) -> None:
        for name in self.values.keys() & names:
            del self.values[name], self.origins[name]

    def with_defaults(self) -> SimpleNamespace:
        defaults = {k: None if v.default is MISSING else v.default for k, v in self.fields.items()}
        return SimpleNamespace(**defaults | self.values)

    def idle(self) -> dict[str, Condition]:
        """The values that can have no effect, each with the condition that does not hold."""
        every, found = self.with_defaults(), {}
        for name in self.values:
            for trait in ("when", "needs"):
                condition = self.fields[name].metadata.get(trait)
                if condition and not condition.holds(every):
                    found[name] = condition
        return found

    def drop_idle(self, report: Callable[[str], None]) -> None:
        """Remove the values that can have no effect, and name any that the user gave."""
        for name, condition in self.idle().items():
            field, value, origin = self.fields[name], self.values[name], self.origins[name]
            self.remove(name)
            typed, usual = origin == COMMAND_LINE, value == field.default
            if typed and not usual and condition is field.metadata.get("needs"):
                raise InputError(f"--{name} applies only {condition.words}")
            asks_nothing = usual and (not typed or not value or value == "none")
            if origin.by_user and not asks_nothing:
                report(f"{origin.refer(name)}: no effect, since it applies only {condition.words}")


def idle_notice(origins: Mapping[str, Origin], reason: str, names: Iterable[str]) -> list[str]:
    """One notice for those of these options that the user gave, or none."""
    given = [origins[name].refer(name) for name in names if origins.get(name, DEFAULT).by_user]
    return [f"{', '.join(given)}: no effect, since {reason}"] if given else []


@contextmanager
def naming_origins(origins: Mapping[str, Origin]) -> Iterator[None]:
    """Make a refusal say who chose each option that it names, unless the user typed it."""
    try:
        yield
    except InputError as error:
        named = dict.fromkeys(re.findall(r"--(\w+)", str(error)))
        others = [name for name in named if origins.get(name, COMMAND_LINE) != COMMAND_LINE]
        if others:
            sources = "; ".join(f"--{name} is from {origins[name].name}" for name in others)
            error.args = (f"{error} ({sources})",)
        raise

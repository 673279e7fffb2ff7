"""A config's command line."""

import argparse
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from codistill.errors import InputError, abridged, did_you_mean, logger
from codistill.options import fields as options
from codistill.options.fields import Config
from codistill.options.layers import COMMAND_LINE, Layer, Settings, naming_origins
from codistill.storage.urls import URL, is_url

# Giving one of these twice looks like a way to name several.
_INPUTS = ("--tokenizer", "--input_dir", "--eval_dir", "--test_file", "--teacher", "--vocab_file")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')} (see {self.prog} --help)")


def parse(
    kind: type[Config],
    argv: Sequence[str],
    command: str,
    about: str | None = None,
    unknown: list[str] | None = None,
) -> Config:
    """The config of a command whose only layer is its command line."""
    return resolve(kind, [read_flags(kind, argv, command, about, unknown)], command)


def resolve(kind: type[Config], layers: Sequence[Layer], command: str) -> Config:
    settings = Settings(kind, layers)
    check_required(settings, command)
    settings.drop_idle(logger.warning)
    with naming_origins(settings.origins):
        return options.build(kind, settings.values | {"origins": settings.origins})


def check_required(settings: Settings, command: str) -> None:
    required = (name for name, field in settings.fields.items() if field.default is MISSING)
    if missing := [f"--{name}" for name in required if name not in settings.values]:
        Parser(f"codistill {command}").error(
            f"the following arguments are required: {', '.join(missing)}"
        )


def read_flags(
    kind: type,
    argv: Sequence[str],
    command: str,
    about: str | None = None,
    unknown: list[str] | None = None,
) -> Layer:
    """With a list as `unknown`, words that are not the config's go there, and are not refused."""
    parser = _parser(kind, command, about, brief="--help-all" not in argv)
    given, rest = parser.parse_known_intermixed_args(argv)
    if unknown is not None:
        unknown += rest
    elif rest:
        word, flags = rest[0].partition("=")[0], (f"--{name}" for name in options.offered(kind))
        parser.error(f"unknown argument {word}{did_you_mean(word, flags)}")
    places = {word.partition("=")[0]: place for place, word in enumerate(argv)}
    in_order = sorted(vars(given).items(), key=lambda item: places.get(f"--{item[0]}", 0))
    found = {name: tuple(value) if isinstance(value, list) else value for name, value in in_order}
    for name, field in options.fields(kind).items():
        if "joins" in field.metadata and name in found:
            found[name] = Path(",".join(map(str, found[name])))
    return Layer(COMMAND_LINE, found)


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The words that `read_flags` turns into these values."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no_{name}")
        elif value is not None:
            words += [f"--{name}={v}" for v in (value if isinstance(value, tuple) else [value])]
    return words


def check_urls(argv: Sequence[str]) -> None:
    """Refuse a URL that holds credentials, before any other message can repeat the word."""
    flag = ""
    for word in argv:
        if word.startswith("-"):
            flag, _, word = word.partition("=")
        for name in filter(is_url, map(str.strip, word.split(","))):
            try:
                URL(name)
            except InputError as error:
                raise InputError(f"{flag}: {error}" if flag else f"a URL {error}") from None
        flag = "" if word else flag


def given_values(argv: Sequence[str], flag: str) -> list[str]:
    words = [part for word in argv for part in word.split("=", word.startswith("--"))]
    return [value for word, value in pairwise(words) if word == flag]


def overridden(argv: Sequence[str]) -> list[str]:
    """A notice for each input that a later flag of the same name replaces."""
    notes = []
    for flag in _INPUTS:
        values = given_values(argv, flag)
        if dropped := [value for value in values if value != values[-1]]:
            notes.append(f"only the last {flag} is used, so {abridged(dropped)} is left out")
    return notes


def argument_type(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows the message of its own kind of error only."""

    def converted(text: str) -> Any:
        try:
            return convert(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(error) from None

    return converted


def _parser(kind: Any, command: str, about: str | None, brief: bool) -> Parser:
    """A brief help leaves out all but the common flags, if the config marks any."""
    known = options.fields(kind)
    common = getattr(kind, "common", [name for name in known if "common" in known[name].metadata])
    brief &= bool(common)
    usage = [
        name.upper() if "positional" in field.metadata else f"--{name} {_metavar(field)}"
        for name, field in known.items()
        if field.default is MISSING or "positional" in field.metadata
    ]
    parser = Parser(
        f"codistill {command}",
        " ".join(["%(prog)s", *usage, "[flags]"]),
        about,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--help-all", action="help", help="show every flag" if brief else None)
    for part in options.members(kind):
        nested = options.is_part(part)
        titled = nested and not brief
        group: Any = parser.add_argument_group(part.type.__doc__) if titled else parser
        for field in options.fields(part.type).values() if nested else [part]:
            if (name := options.flat_name(field)) not in options.withheld(kind):
                _add(group, field, name in common if brief else "removed" not in field.metadata)
    return parser


def _add(parser: argparse.ArgumentParser, field: Field, shown: bool) -> None:
    name, default, about = options.flat_name(field), field.default, field.metadata["help"]
    if known := options.choices(field):
        about += f"; one of {', '.join(known)}"
    if default not in (MISSING, None, (), "") and default is not False and "(default" not in about:
        about += f" (default: {default})"
    settings: dict[str, Any] = {"help": about.replace("%", "%%") if shown else argparse.SUPPRESS}
    if options.value_type(field) is bool:
        parser.add_argument(f"--{name}", action="store_true", **settings)
        # The opposite, for overriding a recipe.
        parser.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
        return
    if typing.get_origin(field.type) is tuple:
        settings["nargs"] = "+" if default is MISSING else "*"
    if "joins" in field.metadata:
        settings["nargs"] = "+"
    if name == "recipe":  # It takes one word at a time, since the next may be positional.
        settings |= {"nargs": None, "action": "append"}
    elif "repeats" in field.metadata:
        settings |= {"nargs": "+", "action": "extend"}
    settings["type"] = argument_type(partial(options.from_text, field))
    if "positional" in field.metadata:
        parser.add_argument(name, metavar=name.upper(), **settings)
    else:
        parser.add_argument(f"--{name}", metavar=_metavar(field), **settings)


def _metavar(field: Field) -> str:
    return {int: "N", float: "X", Path: "PATH", URL: "PATH"}.get(options.value_type(field), "NAME")

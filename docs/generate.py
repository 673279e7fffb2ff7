"""Write docs/reference/flags.md and api.md from the flags and docstrings in the code.

It also writes codistill/api/keywords.py, from which type checkers learn the flags.
"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field
from importlib import import_module
from pathlib import Path
from typing import Any

import codistill
from codistill.cli import COMMANDS
from codistill.options import fields as options
from codistill.storage.urls import URL

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate.py from the code. Do not edit it by hand. -->"
FLAGS_INTRO = """\
`codistill COMMAND --help` prints the same text. For `train` it shows only the common flags, and
`--help-all` shows the rest. A switch takes no value, and `--no_NAME` turns it off again. A number
with no limit listed must still fit a 64-bit integer or a 32-bit float. `train` also accepts
[the flags of older trainers](../guides/migrating.md#flags)."""
API_INTRO = """\
These are all the public names. Import them from `codistill` itself, since its submodules are
internal. [The library guide](../guides/library.md) shows how they fit together."""
KEYWORDS = Path(__file__).parents[1] / "codistill" / "api" / "keywords.py"
KEYWORDS_INTRO = '''\
"""The flags as typed keywords. Written by docs/generate.py from the configs; do not edit it."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, Required, TypedDict

StrPath = str | PathLike[str]
Paths = StrPath | Sequence[StrPath]
Text = StrPath | Sequence[StrPath | float]
"""The items of a list are joined with commas."""
'''


def keywords_module() -> str:
    text = KEYWORDS_INTRO
    for name in ("prepare", "train", "finetune"):
        text += f"\n\nclass {name.title()}Flags(TypedDict, total=False):\n"
        for flag, field in options.offered(import_module(f"codistill.cli.{name}").Config).items():
            if "positional" not in field.metadata:
                line = f"    {flag}: {keyword_type(field)}"
                text += line + "  # noqa: E501  # fmt: skip" * (len(line) > 100) + "\n"
    return text


def keyword_type(field: Field) -> str:
    kind, several = options.value_type(field), getattr(field.type, "__origin__", None) is tuple
    if choices := options.choices(field):
        one = f"Literal{json.dumps(choices)}"
    elif field.default is MISSING:
        one = "StrPath" if kind in (str, Path, URL) else kind.__name__
    else:
        one = {Path: "Paths", URL: "Paths", str: "str" if several else "Text"}.get(
            kind, kind.__name__
        )
    text = f"{one} | Sequence[{one}]" if several and one != "Paths" else one
    text += ' | Literal["auto"]' * options.takes_auto(field)
    return f"Required[{text}]" if field.default is MISSING else f"{text} | None"


def flags_page() -> Iterator[str]:
    yield from ("# Commands and flags", NOTICE, FLAGS_INTRO)
    listed = (f"| [`{name}`](#codistill-{name}) | {about} |" for name, about in COMMANDS.items())
    yield "\n".join(["| Command | Purpose |", "|---|---|", *listed])
    for name in COMMANDS:
        command = import_module(f"codistill.cli.{name.replace('-', '_')}")
        yield from (f"## codistill {name}", markdown(command.__doc__ or ""))
        members = options.members(command.Config)
        if own := [field for field in members if not options.is_part(field)]:
            yield flag_table(own)
        for part in filter(options.is_part, members):
            if offered := options.offered(part.type):
                yield from (f"### {part.type.__doc__}", flag_table(offered.values()))


def flag_table(fields: Iterable[Field]) -> str:
    lines = ["| Flag | Meaning | Default | Values |", "|---|---|---|---|"]
    for field in sorted(fields, key=lambda field: "positional" not in field.metadata):
        name = options.flat_name(field)
        flag = name.upper() if "positional" in field.metadata else f"--{name}"
        about, _, derived = field.metadata["help"].partition("(default: ")
        default = derived.removesuffix(")") or default_text(field.default)
        cells = f"`{flag}`", about.strip(), default, values_text(field)
        lines.append("| " + " | ".join(as_code(c).replace("|", r"\|") for c in cells) + " |")
    return "\n".join(lines)


def default_text(default: Any) -> str:
    if default is MISSING:
        return "required"
    if isinstance(default, bool):
        return "on" if default else "off"
    words = default if isinstance(default, tuple) else [default]
    return "" if default in (None, (), "") else f"`{' '.join(map(str, words))}`"


def values_text(field: Field) -> str:
    if choices := options.choices(field):
        aliases = field.metadata.get("aliases", {})
        plain = {stored: f"`{alias}` (or `{stored}`)" for alias, stored in aliases.items()}
        return ", ".join(plain.get(each, f"`{each}`") for each in choices if each not in aliases)
    names = {bool: "switch", int: "integer", float: "number", Path: "path", URL: "path or URL"}
    stated = {bound: n for bound, n in options.limits(field).items() if bound in field.metadata}
    limits = [f"{options.BOUNDS[bound][1]} {limit:,}" for bound, limit in stated.items()]
    auto = ["or `auto`"] * options.takes_auto(field)
    several = ["one or more"] * (getattr(field.type, "__origin__", None) is tuple)
    return ", ".join([names.get(options.value_type(field), "text"), *limits, *several, *auto])


def api_page() -> Iterator[str]:
    yield from ("# Python API", NOTICE, API_INTRO)
    for name in codistill.__all__:
        yield f"## {name}"
        source = textwrap.dedent(inspect.getsource(getattr(codistill, name)))
        yield from definition(ast.parse(source).body[0], f"codistill.{name}")


def definition(node: Any, name: str) -> Iterator[str]:
    """From the source, since how `inspect` prints a type differs between Python versions."""
    members = node.body if isinstance(node, ast.ClassDef) else []
    functions = {each.name: each for each in members if isinstance(each, ast.FunctionDef)}
    if called := (functions.get("__init__") if members else node):
        yield signature(called, name)
    yield markdown(ast.get_docstring(node) or "")
    attributes = []
    for member, following in zip(members, [*members[1:], None], strict=False):
        if isinstance(member, ast.AnnAssign) and not ast.unparse(member).startswith("_"):
            about = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            attributes.append(f"- `{ast.unparse(member)}` {' '.join(about.split())}".rstrip())
    yield "\n".join(["Fields:\n", *attributes] if attributes else [])
    for method in functions.values():
        if not method.name.startswith("_"):
            yield f"### {node.name}.{method.name}"
            yield from definition(method, method.name)


def signature(function: Any, name: str) -> str:
    if "property" in map(ast.unparse, function.decorator_list):
        return f"`{ast.unparse(function.returns)}`"
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args)).replace("=", " = ")
    result = "" if function.name == "__init__" else f" -> {ast.unparse(function.returns)}"
    if len(name + arguments + result) > 96:
        each = re.split(r", (?=\*|\w+:)", arguments)
        arguments = "".join(f"\n    {argument}," for argument in each) + "\n"
    return f"```text\n{name}({arguments}){result}\n```"


def markdown(docstring: str) -> str:
    """An indented paragraph is code, and an `Args:` paragraph is a list."""
    paragraphs = []
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        if paragraph.startswith("Args:\n"):
            lines = textwrap.dedent(paragraph.removeprefix("Args:\n"))
            listed = re.sub(r"(?m)^(\S[^:]*):", r"- `\1`:", lines)
            paragraphs.append(re.sub(r"\n +", " ", listed))
        elif paragraph.startswith(" "):
            paragraphs.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        else:
            paragraphs.append(as_code(paragraph))
    return "\n\n".join(paragraphs)


def as_code(text: str) -> str:
    """Put backticks around any flag that is not already within them."""
    return re.sub(r"(`[^`]*`)|--[\w-]+", lambda match: match[1] or f"`{match[0]}`", text)


def pages() -> dict[Path, str]:
    made = {"flags.md": flags_page(), "api.md": api_page()}
    texts = {REFERENCE / name: "\n\n".join(filter(None, made[name])) + "\n" for name in made}
    return texts | {KEYWORDS: keywords_module()}


if __name__ == "__main__":
    KEYWORDS.write_text(keywords_module(), "utf-8")  # The API's page imports it.
    for path, text in pages().items():
        path.write_text(text, "utf-8")

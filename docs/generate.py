"""Write docs/reference/flags.md and api.md from the flags and docstrings in the code.

It also writes codistill/api/keywords.py, from which type checkers learn the flags.
"""

import ast
import inspect
import json
import re
import textwrap
from collections import defaultdict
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
Defaults are in brackets, `a|b` is two spellings of one choice, and `...` means one value or more. A
switch takes no value, and `--no_NAME` turns it off. `codistill COMMAND --help` prints the same
text, and `train` also accepts [the flags of older trainers](../guides/migrating.md#flags)."""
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
    for name in ("prepare", "train", "distill", "finetune"):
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
    described: dict[str, str] = {}
    for name in sorted(COMMANDS, key=lambda name: name not in ("prepare", "train")):
        command = import_module(f"codistill.cli.{name.replace('-', '_')}")
        yield f"## codistill {name}"
        yield markdown(re.split(r"\n\nFor example", command.__doc__ or "")[0])
        members = options.members(command.Config)
        taken = list(options.offered(command.Config).values())
        own = [field for field in members if field in taken]
        yield from flag_list(own, name, described)
        for part in filter(options.is_part, members):
            if offered := [each for each in options.fields(part.type).values() if each in taken]:
                yield f"### {part.type.__doc__}"
                yield from flag_list(offered, name, described)


def flag_list(fields: Iterable[Field], command: str, described: dict[str, str]) -> Iterator[str]:
    """`described` has each entry's first command, to which later ones only refer."""
    entries, shared = [], defaultdict(list)
    for field in sorted(fields, key=lambda field: "positional" not in field.metadata):
        entry = flag_entry(field)
        first = described.setdefault(entry, command)
        if first == command or field.default is MISSING:
            entries.append(entry)
        else:
            shared[first].append(f"`{flag_name(field)}`")
    for first, names in shared.items():
        entries.append(f"- {', '.join(names)}: as in [`{first}`](#codistill-{first})")
    yield "\n".join(entries)


def flag_name(field: Field) -> str:
    name = options.flat_name(field)
    return name.upper() if "positional" in field.metadata else f"--{name}"


def flag_entry(field: Field) -> str:
    usage = flag_name(field)
    if choices := options.choices(field):
        aliases = field.metadata.get("aliases", {})
        spellings = {stored: f"{alias}|{stored}" for alias, stored in aliases.items()}
        listed = (spellings.get(each, each) for each in choices if each not in aliases)
        usage += " {" + ",".join(listed) + "}"
    if getattr(field.type, "__origin__", None) is tuple:
        usage += " ..."
    about, _, derived = field.metadata["help"].partition("(default: ")
    default = derived.removesuffix(")") or default_text(field.default)
    words = [f"- `{usage}`:", about.strip(), f"[{default}]" if default else ""]
    return as_code(" ".join(filter(None, words)))


def default_text(default: Any) -> str:
    if default is MISSING:
        return "required"
    if isinstance(default, bool):
        return "on" if default else "off"
    if default in (None, (), ""):
        return ""
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)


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
        lines = textwrap.fill(call(called, name), 96, subsequent_indent="    ")
        yield f"```text\n{lines}\n```"
    yield markdown(ast.get_docstring(node) or "")
    attributes = []
    for member, following in zip(members, [*members[1:], None], strict=False):
        if isinstance(member, ast.AnnAssign) and not ast.unparse(member).startswith("_"):
            about = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            attributes.append(f"- `{ast.unparse(member)}` {' '.join(about.split())}".rstrip())
    yield "\n".join(["Fields:\n", *attributes] if attributes else [])
    for method in functions.values():
        if not method.name.startswith("_") and method.name != "settle":  # That is the trainer's.
            about = markdown(ast.get_docstring(method) or "")
            yield f"**`{call(method, method.name)}`** {about}".rstrip()


def call(function: Any, name: str) -> str:
    """The signature without the arguments' types, which an editor shows."""
    if "property" in map(ast.unparse, function.decorator_list):
        return f"{name}: {ast.unparse(function.returns)}"
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args))
    result = ast.unparse(function.returns)
    return f"{name}({arguments})" + ("" if result == "None" else f" -> {result}")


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

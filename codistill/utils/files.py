"""Reading text files, however they were saved."""

import gzip
import io
import json
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet

from codistill.utils.errors import InputError, warn_once

MAX_LINE_CHARACTERS = 1 << 26
MAX_TYPED_CHARACTERS = 1 << 25
SAMPLE_BYTES = 1 << 23
"""How much of a file decides its encoding."""

_SUPERSETS = {"ascii": "utf-8", "utf-8-sig": "utf-8", "iso8859-1": "cp1252"}


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


def _detect(sample: bytes) -> str | None:
    found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, compat_names=False)["encoding"]
    return found and _SUPERSETS.get(found, found)


def is_text(path: Path) -> bool:
    with _open(path) as file:
        return _detect(file.read(io.DEFAULT_BUFFER_SIZE)) is not None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Stream the lines of a text file, gzipped or not, without their endings."""
    with _open(path) as file:
        buffered: Any = io.BufferedReader(file, SAMPLE_BYTES)  # type: ignore[type-var]
        if not (chosen := encoding or _detect(buffered.peek())):
            raise InputError(f"{path} is not text; give plain text or JSON Lines, gzipped or not")
        if not encoding and chosen != "utf-8":
            warn_once(f"{path} is not UTF-8, so it is read as {chosen}")
        text = io.TextIOWrapper(buffered, chosen, "replace")
        while line := text.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters; "
                    "break it into lines"
                )
            if "\ufffd" in line:
                warn_once(f"{path} has bytes that do not decode as {chosen}; they become U+FFFD")
            yield line.removeprefix("\ufeff").removesuffix("\n")


def read_text(path: Path) -> str:
    """For the small files that people type: configs, recipes and vocabularies."""
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line) + 1) > MAX_TYPED_CHARACTERS:
            raise InputError(
                f"{path} has over {MAX_TYPED_CHARACTERS:,} characters, "
                "far more than a config, a recipe or a vocabulary; is it the right file?"
            )
    return "\n".join(lines)


def parse_text(text: str, loads: Callable[[str], Any], origin: object, first_line: int = 1) -> Any:
    """`loads(text)`. Syntax errors pass through, and Python's own limits get a file and a line."""

    def attempt(text: str) -> Any:
        try:
            return loads(text)
        except (ValueError, RecursionError) as error:
            return error

    def past_limit(result: Any) -> bool:
        return type(result) in (ValueError, RecursionError)  # Syntax errors are subclasses.

    if past_limit(result := attempt(text)):
        lines = text.split("\n")
        line = bisect_left(
            range(len(lines)), True, key=lambda n: past_limit(attempt("\n".join(lines[: n + 1])))
        )
        fault = "a number is too long" if type(result) is ValueError else "nesting is too deep"
        raise InputError(f"{origin}, line {first_line + line}: {fault}")
    if isinstance(result, Exception):
        raise result
    return result


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        value = parse_text(read_text(path), json.loads, path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value

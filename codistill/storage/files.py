"""Reading files, however they were compressed."""

import codecs
import io
import json
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from codistill.errors import InputError, warn_once
from codistill.storage.clients import cause, request
from codistill.storage.urls import Location

MAX_LINE_CHARACTERS = 1 << 26
MAX_TYPED_CHARACTERS = 1 << 25
SAMPLE_BYTES = 1 << 23
"""How much of a file can be examined before it is read."""

_BUGS = (AssertionError, AttributeError, IndexError, KeyError, NameError, TypeError)
_BLOCK = 1 << 20
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19]")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")


class Encoding(NamedTuple):
    """What `--encoding` and `--encoding_errors` say. A file that they do not cover has None."""

    name: str | None = None
    errors: str = "strict"

    @property
    def codec(self) -> str:
        return self.name or "utf-8-sig"


@contextmanager
def _blamed(path: Location) -> Iterator[None]:
    """Blame the file for a failure. Every decompressor and parser has its own kinds of error."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"out of memory while reading {path}; is it damaged?") from error
    except Exception as error:
        if type(error) in _BUGS:
            raise
        told = getattr(error, "strerror", None) or cause(error)[1]
        raise InputError(f"cannot read {path}: {told}") from error


def can_seek(path: Location) -> bool:
    """A web server need not serve a part of a file."""
    return not str(path).startswith(("http://", "https://"))


def open_stored(path: Location) -> io.BufferedReader:
    """A file's bytes as they are stored. One at a URL is fetched as it is read."""
    if isinstance(path, Path):  # A descriptor has no name, so xopen goes by the content.
        return open(os.open(path, os.O_RDONLY), "rb")
    size = SAMPLE_BYTES if can_seek(path) else 0
    return io.BufferedReader(request(path, lambda system, name: system.open(name, block_size=size)))


@contextmanager
def _decompressed(path: Location) -> Iterator[Any]:
    with (
        _blamed(path),
        open_stored(path) as stored,
        xopen(stored, "rb", threads=0) as content,
    ):
        yield content


def is_binary(head: bytes, encoding: Encoding) -> bool:
    """Text in another encoding does not count, so that it is reported and not skipped."""
    if head.startswith(_UTF_16_MARKS):
        return False
    text = head.decode(encoding.codec, "replace")
    return len(_CONTROLS.findall(text)) > 0.01 * len(text)


def read_head(path: Location) -> bytes:
    """The first few kilobytes of a file, decompressed."""
    with _decompressed(path) as content:
        return content.read(1 << 13)


def content_suffix(path: Location) -> str:
    """The suffix that says what a file holds: `.csv` for `A.CSV.gz`."""
    return os.path.splitext(_COMPRESSED.sub("", path.name.lower()))[1]


class InputFile:
    """An open file whose start can be examined before it is read, as a pipe's must be."""

    def __init__(self, path: Any, content: Any, encoding: Encoding | None) -> None:
        self.path, self.encoding = path, encoding
        self.binary: Any = io.BufferedReader(content, SAMPLE_BYTES)
        self.head: bytes = self.binary.peek()

    def opening(self, size: int) -> str:
        """The text of the first `size` bytes."""
        return "".join(self._decoded([self.head[:size]])).removeprefix("\ufeff")

    def blocks(self) -> Iterator[str]:
        """Stream the text in large pieces, with every kind of line ending as a line feed."""
        return self._decoded(chain(iter(partial(self.binary.read, _BLOCK), b""), [b""]))

    def _decoded(self, blocks: Iterable[bytes]) -> Iterator[str]:
        """An empty block is the end of the file."""
        encoding, line = self.encoding or Encoding(), 1
        codec = codecs.getincrementaldecoder(encoding.codec)(encoding.errors)
        decoder = io.IncrementalNewlineDecoder(codec, translate=True)
        for block in blocks:
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                codec.errors = "replace"
                before = decoder.decode(block[: error.start - len(error.object)], final=True)
                fault = f"the byte {error.object[error.start]:#04x}"
                raise self._not_text(line + before.count("\n"), fault, replaceable=True) from error
            # Much UTF-16 is valid in other encodings. A stray NUL does no harm.
            if text.count("\0") > 2 + len(text) // 500:
                line += text.count("\n", 0, text.index("\0"))
                raise self._not_text(line, "text full of NUL bytes", replaceable=False)
            if encoding.errors == "replace" and "\ufffd" in text:
                warn_once(f"{self.path} is read with U+FFFD for the bytes that do not decode")
            line += text.count("\n")
            if text:
                yield text

    def _not_text(self, line: int, fault: str, replaceable: bool) -> InputError:
        if self.encoding is None:
            name, remedy = "UTF-8", "save the file as UTF-8, since --encoding does not apply to it"
        else:
            name = self.encoding.name or "UTF-8"
            remedy = "name the file's encoding with --encoding, such as cp1252 or utf-16"
            if replaceable:
                remedy += ", or read on with --encoding_errors replace"
        return InputError(f"{self.path}, line {line}: {fault} is not {name}; {remedy}")

    def lines(self) -> Iterator[str]:
        """Stream the lines, without their endings."""
        return chain.from_iterable(self._line_batches())

    def _line_batches(self) -> Iterator[list[str]]:
        unfinished = ""
        for block in self.blocks():
            lines = block.split("\n")
            lines[0] = unfinished + lines[0]
            if len(lines[0]) >= MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{self.path} has a line of over {MAX_LINE_CHARACTERS:,} characters; "
                    "break it into lines"
                )
            unfinished = lines.pop()
            # Files that were joined have a byte-order mark wherever one of them began.
            yield [line.removeprefix("\ufeff") for line in lines]
        if unfinished:
            yield [unfinished.removeprefix("\ufeff")]


@contextmanager
def open_input(path: Location, encoding: Encoding | None = None) -> Iterator[InputFile]:
    """Open a file or a pipe, which may be compressed with gzip, zstd, bzip2 or xz."""
    with _decompressed(path) as content:
        yield InputFile(path, content, encoding)


def read_lines(path: Path, encoding: Encoding | None = None) -> Iterator[str]:
    """Stream the lines of a text file, without their endings."""
    with open_input(path, encoding) as file:
        yield from file.lines()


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

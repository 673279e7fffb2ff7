"""Reading files that people typed, and writing files that are whole or absent."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from codistill.errors import InputError

MAX_LINE_CHARACTERS = 1 << 26
MAX_TYPED_CHARACTERS = 1 << 25

_MARKS = {  # UTF-32 first: its little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = (b"%PDF-", b"PK\x03\x04", b"\x89HDF", b"PAR1", b"BZh91AY", b"\x28\xb5\x2f\xfd")


class NotTextError(InputError):
    """The file is binary."""


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("codistill-1252", _as_windows_1252)


def _encoding(head: bytes, path: Path) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > max(1, len(head) / 1000) or head.startswith(_OTHER_FORMATS):
        raise NotTextError(f"{path} is not text; give plain text or JSON Lines, gzipped or not")
    return "utf-8-sig"


def read_lines(path: Path) -> Iterator[str]:
    """Stream a text file's lines without their endings, however it was saved.

    gzip and UTF-16 are recognised by content. Bytes that are not UTF-8 are read as
    Windows-1252, which covers Latin-1.
    """
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=raw)))
            encoding = _encoding(raw.peek(4096)[:4096], path)
            errors = "codistill-1252" if encoding == "utf-8-sig" else "strict"
            text = io.TextIOWrapper(raw, encoding, errors)
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters; "
                        "break it into lines"
                    )
                yield line.removesuffix("\n")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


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


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        yield scratch
        if scratch.stat().st_mode != usual_mode:  # safetensors writes for the owner alone.
            scratch.chmod(usual_mode)
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")

"""Streaming the records of tables and JSON files. A format is a function and a line of FORMATS."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from codistill.data.text.columns import ColumnError, find_column
from codistill.data.text.delimited import read_delimited, starts_with_header
from codistill.data.text.parts import WHOLE, Part, lines_in
from codistill.errors import InputError
from codistill.storage.files import (
    MAX_LINE_CHARACTERS,
    Encoding,
    InputFile,
    can_seek,
    content_suffix,
    open_input,
    open_stored,
    parse_text,
)
from codistill.storage.urls import Location

Columns = Sequence[str] | None
Numbered = Iterator[tuple[int, Any]]
"""Records, each with the number of its line or row."""

_BATCH_ROWS = 256
_JSON = json.JSONDecoder(strict=False)
_JSON_ARRAY = re.compile(r'\s*\[\s*\{\s*"')
_JSON_OVER_LINES = re.compile(r"\s*(\[|\{ *\n)")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class Format(NamedTuple):
    read: Callable[[InputFile, Columns], Numbered]
    unit: str
    """What the numbers of its records count."""
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()
    """How a binary format's files start."""
    resembles: Callable[[InputFile, Sequence[str]], bool] | None = None
    """Whether text has this format, whatever the file is called."""


def read_records(
    path: Path, encoding: Encoding | None = None, columns: Columns = None
) -> Iterator[dict[str, Any]]:
    """Stream the records of a Parquet, Arrow, JSON, JSON Lines, CSV or TSV file.

    With `columns`, each record has just those keys, whatever their letter case in the file, and
    a missing one is a ColumnError. The values of CSV and TSV files are strings.
    """
    with open_input(path, encoding) as file:
        yield from records_of(file, find_format(file, columns or ()) or FORMATS["CSV"], columns)


def records_of(file: InputFile, found: Format, columns: Columns) -> Iterator[dict[str, Any]]:
    for number, record in found.read(file, columns):
        if not isinstance(record, dict):
            raise InputError(f"{file.path}, {found.unit} {number}: expected a JSON object")
        yield record


def read_texts(file: InputFile, found: Format, text_key: str, part: Part = WHOLE) -> Iterator[str]:
    """Stream the text of each record. A null is a document with no text."""
    try:
        for number, record in _records_in(file, found, [text_key], part):
            text = record[text_key] if isinstance(record, dict) else record
            if isinstance(text, str):
                yield text
            elif text is not None or record is None:
                raise ColumnError(
                    f"{file.path}, {found.unit} {number}: no string under {text_key!r}"
                )
    except ColumnError as error:
        raise InputError(f"{error}; name the text's column with --text_key") from error


def _records_in(file: InputFile, found: Format, columns: Columns, part: Part) -> Numbered:
    if found.read is _read_parquet:
        yield from _read_parquet(file, columns, part)
    elif found.read is _read_json and not _JSON_OVER_LINES.match(file.opening(1 << 12)):
        with lines_in(file, part) as lines:
            yield from _read_json(lines, columns) if lines else ()
    elif not part.number:
        yield from found.read(file, columns)


def find_format(file: InputFile, columns: Sequence[str]) -> Format | None:
    """Go by a file's content, and then by its name. None means plain text."""
    if found := binary_format(file.path, file.head):
        return found
    for found in FORMATS.values():
        if content_suffix(file.path) in found.suffixes or (
            found.resembles and found.resembles(file, columns)
        ):
            return found
    return None


def binary_format(path: Location, head: bytes) -> Format | None:
    binary = [found for found in FORMATS.values() if found.magic]
    by_content = [found for found in binary if head.startswith(found.magic)]
    by_name = [found for found in binary if content_suffix(path) in found.suffixes]
    return next(iter(by_content + by_name), None)


def _read_parquet(file: InputFile, columns: Columns, part: Part = WHOLE) -> Numbered:
    parquet = _pyarrow(file).parquet
    with _seekable(file) as source:
        table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        stored = columns and [names[find_column(names, name, file.path)] for name in columns]
        start, stop = part.of(table.metadata.num_rows)
        row = 0
        for group in range(table.num_row_groups):
            end = row + table.metadata.row_group(group).num_rows
            if start < end and row < stop:
                for batch in table.iter_batches(_BATCH_ROWS, [group], stored, use_threads=False):
                    first = max(start, row)
                    wanted = batch[first - row : stop - row]
                    yield from enumerate(_batch_records([wanted], columns, file.path), first + 1)
                    if (row := row + len(batch)) >= stop:
                        return
            row = end


def _read_arrow(file: InputFile, columns: Columns) -> Numbered:
    """Arrow has a format for files and one for streams, which is what `datasets` saves."""
    ipc = _pyarrow(file).ipc
    if not file.head.startswith(b"ARROW1"):
        yield from enumerate(_batch_records(ipc.open_stream(file.binary), columns, file.path), 1)
        return
    with _seekable(file) as source:
        table = ipc.open_file(source)
        batches = map(table.get_batch, range(table.num_record_batches))
        yield from enumerate(_batch_records(batches, columns, file.path), 1)


def _pyarrow(file: InputFile) -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"reading {file.path} needs pyarrow; run `pip install 'codistill[arrow]'`"
        ) from error
    return pyarrow


@contextmanager
def _seekable(file: InputFile) -> Iterator[Any]:
    """A format with its index at the end cannot be read from a pipe or a decompressor."""
    if file.path.is_file() if isinstance(file.path, Path) else can_seek(file.path):
        with open_stored(file.path) as stored:
            if stored.read(8) == file.head[:8]:
                stored.seek(0)
                yield stored
                return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file.binary, copy)
        copy.seek(0)
        yield copy


def _batch_records(batches: Iterable[Any], columns: Columns, path: Path) -> Iterator[dict]:
    for batch in batches:
        if columns is not None:
            places = [find_column(batch.schema.names, name, path) for name in columns]
            batch = batch.select(places).rename_columns(list(columns))
        batch.validate(full=True)  # Damaged offsets would otherwise crash the process.
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _resembles_json(file: InputFile, columns: Sequence[str]) -> bool:
    start = file.opening(1 << 12)
    if not start.lstrip().startswith("{") and start.strip():
        return bool(_JSON_ARRAY.match(start))
    first, ended, _ = file.opening(len(file.head)).lstrip().partition("\n")
    try:
        return isinstance(_JSON.decode(first), dict)
    except (ValueError, RecursionError):
        return not ended and first.startswith('{"')  # The line may be longer than the sample.


def _read_json(file: InputFile, columns: Columns) -> Numbered:
    over_lines = _JSON_OVER_LINES.match(file.opening(1 << 12))
    for line, record in _json_values(file) if over_lines else _json_lines(file):
        if columns is not None and isinstance(record, dict):
            try:
                record = {name: record[name] for name in columns}
            except KeyError:
                keys, place = list(record), f"{file.path}, line {line}"
                record = {name: record[keys[find_column(keys, name, place)]] for name in columns}
        yield line, record


def _json_lines(file: InputFile) -> Numbered:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            try:
                yield number, parse_text(line, _JSON.decode, file.path, number)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{file.path}, line {number}: not JSON ({error.msg}); "
                    "expected one object a line, or an array of objects"
                ) from error


def _json_values(file: InputFile) -> Numbered:
    """The items of an array, or objects that are indented over lines, one at a time."""
    blocks, text, at, line, in_array = file.blocks(), "", 0, 1, False
    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        assert gap
        at, line = gap.end(), line + gap[0].count("\n")
        if at == len(text):
            if not (text := next(blocks, "")):
                break
            at = 0
        elif text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
        else:
            try:
                value, end = _JSON.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # The value may go on in the next block.
                if len(text) - at < MAX_LINE_CHARACTERS and (more := next(blocks, "")):
                    text, at = text[at:] + more, 0
                    continue
                line += text.count("\n", at, error.pos)
                raise InputError(
                    f"{file.path}, line {line}: not JSON ({error.msg}), "
                    f"or a record of over {MAX_LINE_CHARACTERS:,} characters"
                ) from error
            except (ValueError, RecursionError):
                parse_text(text[at:], _JSON.raw_decode, file.path, line)  # It names the limit.
                raise
            yield line, value
            at, line = end, line + text.count("\n", at, end)
    if in_array:
        raise InputError(f"{file.path}, line {line}: the array is not closed; is it cut short?")


FORMATS = {
    "Parquet": Format(_read_parquet, "row", (".parquet",), (b"PAR1",)),
    "Arrow": Format(_read_arrow, "row", (".arrow", ".feather"), (b"ARROW1", b"\xff\xff\xff\xff")),
    "JSON": Format(_read_json, "line", (".json", ".jsonl", ".ndjson"), resembles=_resembles_json),
    "CSV": Format(read_delimited, "line", (".csv", ".tsv"), resembles=starts_with_header),
}
TABLE_SUFFIXES = tuple(suffix for each in FORMATS.values() for suffix in each.suffixes)

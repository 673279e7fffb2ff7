"""Reading CSV and TSV, whatever the separator and wherever the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from codistill.data.text.columns import find_column, folded
from codistill.errors import InputError
from codistill.storage.files import MAX_LINE_CHARACTERS, InputFile

_SAMPLE_BYTES = 1 << 20
_SAMPLE_LINES = 10_000
_TITLE_LINES = 30
_TABS = {"delimiter": "\t"}
_DIALECTS: list[dict[str, Any]] = [
    _TABS,
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},  # In most TSV files a quote is just text.
    {"delimiter": ";"},
    {"delimiter": ","},  # Of those that fit equally the first wins, as a comma may mark decimals.
    {"delimiter": "|"},
]


class Header(NamedTuple):
    names: list[str]
    line: int
    """How many lines precede it."""
    dialect: dict[str, Any]
    named: bool
    """Whether it has every column that was asked for."""
    fit: float
    """The share of the sampled rows that have as many fields as it has."""


def starts_with_header(file: InputFile, columns: Sequence[str]) -> bool:
    """Whether a file is plainly a table with these columns, although its name does not say so."""
    start = folded(file.opening(1 << 12))
    cells = {cell.strip(' "') for cell in re.split("[,\t;|\n]", start)}
    if not columns or not cells.issuperset(map(folded, columns)):
        return False
    header = find_header(file, columns)
    return header.named and len(header.names) > 1 and header.fit > 0.95


def read_delimited(
    file: InputFile, columns: Sequence[str] | None
) -> Iterator[tuple[int, dict[str, str]]]:
    if not (names := (header := find_header(file, columns or ())).names):
        return
    places = {name.strip(): at for at, name in enumerate(names)}
    if columns is not None:
        places = {column: find_column(names, column, file.path) for column in columns}
    for line, row in read_rows(file, header, max(places.values(), default=0) + 1):
        if row != names:  # Joined files repeat the header.
            yield line, {name: row[at] for name, at in places.items()}


def read_rows(file: InputFile, header: Header, needed: int) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it, each with its line and with at least `needed` fields."""
    lines, line, width = islice(file.lines(), header.line, None), header.line + 1, len(header.names)
    taken: list[str] = []

    def rows() -> Iterator[list[str]]:
        try:
            yield from _rows(lines, header.dialect, taken)
        except csv.Error:
            if header.dialect != _TABS:
                raise
            # The first quote that is only text came after the sample.
            yield from _rows(chain(list(taken), lines), _TABS | {"quoting": csv.QUOTE_NONE}, taken)

    try:
        for row in rows():
            if any(map(str.strip, row)):
                if len(row) < needed or any(map(str.strip, row[width:])):
                    raise csv.Error(f"the row has {len(row)} field(s) and the header {width}")
                yield line, row
            line += len(taken)
    except csv.Error as error:
        raise InputError(
            f"{file.path}, line {line}: {error}; is the file cut short, or a field badly quoted?"
        ) from error


def _rows(lines: Iterable[str], dialect: dict[str, Any], taken: list[str]) -> Iterator[list[str]]:
    """`taken` holds the lines of the latest row. In a TSV, quotes must not join whole rows."""

    def source() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield f"{line}\n"

    csv.field_size_limit(MAX_LINE_CHARACTERS)
    taken.clear()
    width = 0
    for row in csv.reader(source(), strict=True, **dialect):
        width = width or len(row)
        joins = dialect == _TABS and width > 1 and (len(taken) > 1 or len(row) < width)
        if joins and {line.count("\t") + 1 for line in taken if line} == {width}:
            raise csv.Error("quotes join fields that tabs separate")
        yield row
        taken.clear()


def find_header(file: InputFile, columns: Sequence[str], **given: Any) -> Header:
    """Try each dialect on the file's start. csv.Sniffer is misled by prose and by titles."""
    lines = file.opening(_SAMPLE_BYTES).split("\n")[:_SAMPLE_LINES]
    whole = len(file.head) <= _SAMPLE_BYTES and len(lines) < _SAMPLE_LINES
    headers = [_header(lines, whole, dialect | given, columns) for dialect in _DIALECTS]
    return max(headers, key=lambda h: (h.named, len(h.names) > 1 and h.fit > 0.5, h.fit, -h.line))


def _header(
    lines: list[str], whole: bool, dialect: dict[str, Any], columns: Sequence[str]
) -> Header:
    """The row with the wanted names, or else the first that is as wide as most rows are."""
    top = [next(csv.reader([line[: 1 << 16]], **dialect)) for line in lines[:_TITLE_LINES]]
    if not (filled := [at for at, row in enumerate(top) if _width(row)]):
        return Header([], 0, dialect, named=False, fit=0)
    wanted = set(map(folded, columns))
    # A name below a row as wide as its own is only a value.
    named = [
        at
        for at in filled
        if wanted
        and wanted <= set(map(folded, top[at]))
        and not any(_width(row) >= max(2, _width(top[at])) for row in top[:at])
    ]
    if named:
        line = max(named, key=lambda at: _width(top[at]))  # A title may be a column's name too.
    else:
        rows = _sample_rows(lines, whole, dialect)[0] or top
        usual = Counter(map(_width, rows)).most_common(1)[0][0]
        line = next((at for at in filled if _width(top[at]) >= usual), filled[0])
    if len(top[line]) > 1 and all(name.startswith(" ") for name in top[line][1:]):
        dialect = dialect | {"skipinitialspace": True}
    rows, sound = _sample_rows(lines[line:], whole, dialect)
    names, *rows = rows or [top[line]]
    fit = sum(len(row) == len(names) for row in rows) / max(1, len(rows))
    return Header(names, line, dialect, bool(named), fit if sound else 0.9 * fit)


def _width(row: Sequence[str]) -> int:
    """A spreadsheet pads its rows with empty fields, which do not count."""
    return max((at for at, field in enumerate(row, 1) if field.strip()), default=0)


def _sample_rows(
    lines: list[str], whole: bool, dialect: dict[str, Any]
) -> tuple[list[list[str]], bool]:
    """The rows before the first fault of quoting, and whether there is no such fault."""
    rows, unread = [], iter(lines)
    try:
        for row in _rows(unread, dialect, []):
            if any(map(str.strip, row)):
                rows.append(row)
    except csv.Error:
        return rows, not whole and next(unread, None) is None  # A sample may end inside a field.
    return rows, True

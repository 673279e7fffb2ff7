"""Reading a task's file as columns, whatever its format."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from codistill.data.text.delimited import find_header, read_rows
from codistill.data.text.records import FORMATS, find_format, records_of
from codistill.errors import InputError, no_effect
from codistill.finetuning.columns import Table, column_names, is_usual_name
from codistill.finetuning.config import TaskConfig
from codistill.finetuning.conll import is_conll, read_conll
from codistill.storage.files import Encoding, InputFile, open_input

_FRACTION = re.compile(r"-?\d+[.,]\d+")


def read_table(path: Path, config: TaskConfig, most: int | None = None) -> Table:
    """With `most`, a table is read only until it has given about so many characters."""
    with open_input(path, Encoding(config.encoding, config.encoding_errors)) as file:
        found = find_format(file, ()) or FORMATS["CSV"]
        if not (config.delimiter or config.quoting) and is_conll(file):
            return read_conll(file, config.header)
        if found is FORMATS["CSV"]:
            return _read_delimited(file, config, most)
        records = list(until_characters(records_of(file, found, None), most))
    kind = next(name for name, each in FORMATS.items() if each is found)
    for flag in ("delimiter", "quoting", "header"):
        if getattr(config, flag) is not None:
            no_effect(flag, f"{path} is {kind}")
    if not records:
        raise InputError(f"{path} has no rows")
    names = dict.fromkeys(name for record in records for name in record)
    return Table(path, {name: [record.get(name) for record in records] for name in names}, kind)


def until_characters(rows: Iterable[Any], most: int | None) -> Iterator[Any]:
    for row in rows:
        yield row
        if most is not None and (most := most - len(repr(row))) < 0:
            return


def _read_delimited(file: InputFile, config: TaskConfig, most: int | None) -> Table:
    given: dict[str, object] = {"delimiter": config.separator} if config.delimiter else {}
    if config.quoting:
        given["quoting"] = csv.QUOTE_NONE if config.quoting == "none" else csv.QUOTE_MINIMAL
    wanted = [name for name in (*config.text_column, config.label_column) if name]
    top = find_header(file, [name for name in wanted if not name.isdigit()], **given)
    rows = [row for _, row in until_characters(read_rows(file, top, len(top.names)), most)]
    others, header = [row for row in rows if row != top.names], config.header
    if header is None:
        header = top.named or _is_header(top.names, others)
    if not (rows := others if header else rows):
        raise InputError(f"{file.path} has no rows")
    quoting = "none" if top.dialect.get("quoting") == csv.QUOTE_NONE else "csv"
    about = f"a table with --delimiter {top.dialect['delimiter']!r} --quoting {quoting} "
    about += f"--{'header' if header else 'no_header'}, from line {top.line + 1}"
    if joined := [field for row in rows for field in row if "\n" in field]:
        about += f", in which quotes carry {len(joined):,} field(s) over several lines"
        firsts, lasts = ({row[at] for row in rows} - {""} for at in (0, -1))
        for field in () if config.quoting else joined:
            lines = [line.split(top.dialect["delimiter"]) for line in field.split("\n")]
            ends = all(len(line) > 1 and line[-1] in lasts for line in lines[:-1])
            if ends or all(len(line) > 1 and line[0] in firsts for line in lines[1:]):
                raise InputError(
                    f"{file.path}: quotes join what look like {len(lines)} rows, from "
                    f"{field[:40]!r}; give --quoting none if they are rows, or else --quoting csv"
                )
    names = column_names(top.names, header)
    return Table(file.path, {n: [row[at] for row in rows] for at, n in enumerate(names)}, about)


def _is_header(first: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """A column's name is no score, and is not among the values below it."""
    values = [
        bool(_FRACTION.fullmatch(name) or any(row[at] == name for row in others))
        for at, name in enumerate(first)
    ]
    cells = [(name, value) for name, value in zip(first, values, strict=True) if name.strip()]
    if [name for name, _ in cells] == list(map(str, range(len(cells)))):  # pandas' default names.
        return True
    usual = any(is_usual_name(name) and not value for name, value in cells)
    return usual or not any(value for _, value in cells)


def stored_label_names(table: Table, column: str) -> list[str]:
    """Hugging Face's datasets number their labels, and keep the names in the schema."""
    if table.about not in ("Parquet", "Arrow"):
        return []
    from pyarrow import ipc, parquet

    try:
        arrow, path = table.about == "Arrow", str(table.path)
        schema = ipc.open_stream(path).schema if arrow else parquet.read_schema(path)
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    except (KeyError, OSError, TypeError, ValueError):
        return []

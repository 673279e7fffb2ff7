"""Unlabelled text for a task: a row for each line, paragraph or record."""

import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from codistill.data.text.documents import read_documents, sentences_of
from codistill.data.text.records import find_format
from codistill.errors import InputError
from codistill.finetuning.columns import infer_text_columns, is_usual_name
from codistill.finetuning.config import TaskConfig
from codistill.finetuning.conll import is_conll
from codistill.finetuning.tables import read_table, until_characters
from codistill.storage.files import Encoding, open_input

Texts = tuple[str, ...]
"""One text, or a pair."""
MOST_CHARACTERS = 1 << 27
_MOST_HELD_OUT = 1000


def read_rows(files: Sequence[Path], how: TaskConfig, key: str, notes: list[str]) -> list[Texts]:
    """With no repeats. They are held in memory, so the files share `MOST_CHARACTERS` equally."""
    rows, most = list[Texts](), MOST_CHARACTERS // len(files)
    for file in files:
        rest = _rows_of(file, how, key, 4 * most)  # A table has other columns too.
        own = list(until_characters(rest, most))
        if next(rest, None):
            notes.append(f"only the first {len(own):,} rows of {file} are used")
        rows += (row for row in own if all(map(str.strip, row)))
    return list(dict.fromkeys(rows))


def _rows_of(path: Path, how: TaskConfig, key: str, most: int) -> Iterator[Texts]:
    encoding = Encoding(how.encoding, how.encoding_errors)
    with open_input(path, encoding) as file:
        lines = list(filter(str.strip, file.opening(1 << 14).split("\n")[:-1]))
        tabbed = lines and all("\t" in line.strip() for line in lines)
        # Prose may happen to have columns, but not so few last words.
        tagged = 3 * len({line.split()[-1] for line in lines}) < len(lines) or path.suffix != ".txt"
        is_table = tabbed or find_format(file, [key]) or (tagged and is_conll(file))
    if is_table:
        yield from _table_rows(path, how, key, most)
        return
    numbers = count()
    for document in read_documents(path, "auto", key, encoding):
        for paragraph in document.paragraphs:
            if document.layout == "paragraphs" and next(numbers) % 2:  # Short rows matter too.
                yield from zip(sentences_of(paragraph, document.layout))
            else:
                yield (paragraph,)


def _table_rows(path: Path, how: TaskConfig, key: str, most: int) -> Iterator[Texts]:
    table = read_table(path, how, most)
    unnamed = not any(map(is_usual_name, table.columns)) and any(" " in n for n in table.columns)
    if unnamed and "--header" in table.about and not (how.header or how.text_column):
        table = read_table(path, replace(how, header=False), most)  # Its first row is text too.
    given = (
        how.text_column
        or [name for name in (table.text, key) if name and name in table.columns][:1]
    )
    names = [table.find(name, "--text_column") for name in given]
    names = names or infer_text_columns(table.columns, "", path)
    for number, row in enumerate(zip(*(table.columns[name] for name in names), strict=True), 1):
        if any(isinstance(value, dict | bytes) for value in row):
            raise InputError(f"{path}, row {number}: expected text; check --text_column")
        texts = (" ".join(map(str, each)) if isinstance(each, list) else each for each in row)
        # JSON may hold half of a surrogate pair, which no tokenizer takes.
        yield tuple(str(text or "").encode(errors="ignore").decode() for text in texts)


def hold_out(rows: Sequence[Texts]) -> tuple[list[Texts], list[Texts]]:
    """Those to train on, and up to a tenth to hold out. Pairs with one first text stay together."""
    keys = [zlib.crc32(row[0].encode()) for row in rows]
    limit = sorted(keys)[min(_MOST_HELD_OUT, len(rows) // 10)] if rows else 0
    pairs = list(zip(rows, keys, strict=True))
    return [row for row, key in pairs if key >= limit], [row for row, key in pairs if key < limit]


def as_pairs(rows: Sequence[Texts], varied: bool) -> list[Texts]:
    """For a cross-encoder, which must see texts that match well, slightly and not at all.

    A few words of a text make a query for it, for its neighbour or for a stranger. Pairs that are
    given get such company only if they are to be `varied`.
    """
    draw, pairs = random.Random(0), list[Texts]()

    def query(text: str) -> str:
        words, size = text.split(), draw.randint(2, 12)
        first = draw.randint(0, max(0, len(words) - size))
        return " ".join(word for word in words[first : first + size] if draw.random() < 0.8)

    for at, row in enumerate(rows):
        first, last = row[0], row[-1]
        other = draw.choice([rows[at - 1], draw.choice(rows)])[-1]
        if len(row) == 2:
            pairs += [row, (last, first), (query(last), first)] if varied else [row]
        if len(row) == 1 or varied:
            pairs += [(query(first), last), (draw.choice([first, query(first)]), other)]
    return [pair for pair in pairs if pair[0]]

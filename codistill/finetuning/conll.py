"""Reading CoNLL and CoNLL-U: a word on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from codistill.data.text.records import binary_format
from codistill.errors import InputError
from codistill.finetuning.columns import is_usual_name
from codistill.storage.files import Encoding, content_suffix, open_input, read_head, read_lines

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NUMBERED = re.compile(r"\d[-.\d]*\t.*\t")
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")


def is_conll(path: Path, encoding: Encoding) -> bool:
    """Published files have all sorts of names, so the first lines decide for an unknown one."""
    if (suffix := content_suffix(path)) in _SUFFIXES:
        return True
    if suffix in (".csv", ".json", ".jsonl") or binary_format(path, read_head(path)):
        return False
    with open_input(path, encoding) as file:
        lines = file.opening(1 << 16).strip().split("\n")
    words = [line for line in lines if line.strip() and not _is_comment(line)]
    if not words or all(map(str.strip, lines)) or words[0].startswith(("{", "[")):
        return False
    if any(map(is_usual_name, _fields(words[0]))) and all(map(str.isidentifier, _fields(words[0]))):
        return not any(map(is_usual_name, _fields(words[0])[1:]))  # A header names its labels.
    width = len(_fields(words[0]))
    alike = sum(len(line.split()) == width for line in words)
    return width > 1 and alike > 0.9 * len(words)


def read_conll(path: Path, encoding: Encoding) -> tuple[list[dict[str, list[str]]], str, str]:
    """The sentences, and the columns that usually hold the words and the tags.

    CoNLL-U's columns have their standard names. Those of other files are numbered from 1.
    """
    text = list(read_lines(path, encoding))
    # Where every word has a number before it, no word's line starts with #.
    hashes_are_comments = all(_NUMBERED.match(line) for line in text if line.strip()[:1] not in "#")
    lines = [
        (number, _fields(line))
        for number, line in enumerate(text, 1)
        if not (_is_comment(line) or line.startswith("#" if hashes_are_comments else "-DOCSTART-"))
    ]
    widths = Counter(len(fields) for _, fields in lines if fields)
    if not widths:
        return [], "", ""
    width = widths.most_common(1)[0][0]
    for number, fields in lines:
        if fields and (len(fields) != width or width < 2):
            raise InputError(
                f"{path}, line {number}: expected {max(2, width)} fields with a word and its tag, "
                f"but found {len(fields)}"
            )
    rows = [fields for _, fields in lines]
    numbered = width > 2 and all(row[0][0].isdigit() for row in rows if row)
    if numbered and width == len(_CONLLU):
        rows = [row for row in rows if not (row and _RANGE_OR_EMPTY_NODE.fullmatch(row[0]))]
        return list(_sentences(rows, _CONLLU)), "form", "upos"
    names = tuple(str(n) for n in range(1, width + 1))
    return list(_sentences(rows, names)), names[numbered], names[-1]


def _sentences(rows: list[list[str]], names: tuple[str, ...]) -> Iterator[dict[str, list[str]]]:
    for filled, sentence in groupby(rows, bool):
        if filled:
            yield dict(zip(names, map(list, zip(*sentence, strict=True)), strict=True))


def _fields(line: str) -> list[str]:
    """Only tabs and plain spaces separate, since a word may be another kind of space."""
    return [field for field in line.strip(" \t").split("\t" if "\t" in line else " ") if field]


def _is_comment(line: str) -> bool:
    """A hashtag, or a lone # with its tags, is a word."""
    return line.startswith("# ") and "\t" not in line and (" = " in line or line[2:3].islower())

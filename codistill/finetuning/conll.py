"""Reading CoNLL and CoNLL-U: a word on each line, and a blank line after each sentence."""

import re
from collections import Counter
from itertools import groupby
from pathlib import Path

from codistill.data.text.records import binary_format
from codistill.errors import InputError
from codistill.finetuning.columns import Table, column_names, is_usual_name
from codistill.finetuning.metrics import is_entity_tag, marks_entities, split_tag
from codistill.storage.files import InputFile, content_suffix

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes", ".bilou")
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NUMBERED = re.compile(r"\d[-.\d]*[\t ].*[\t ]")
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")
_WORD = re.compile(r"(word|token|form)s?", re.IGNORECASE)


def is_conll(file: InputFile) -> bool:
    """Published files have all sorts of names, so the first lines decide for an unknown one."""
    if (suffix := content_suffix(file.path)) in _SUFFIXES:
        return True
    if suffix in (".csv", ".json", ".jsonl") or binary_format(file.path, file.head):
        return False
    lines = file.opening(1 << 16).strip().split("\n")
    words = [line for line in lines if line.strip() and not line.startswith("#")]
    if not words or all(map(str.strip, lines)) or lines[0].startswith(('{"', "[{", "[\n")):
        return False
    first = _fields(words[0])
    tagged = any(map(_WORD.fullmatch, first)) or any("\tB-" in line for line in words)
    if sum(map(is_usual_name, first)) > 1 and not tagged:
        return False  # A table of one-word texts.
    alike = sum(len(line.split()) == len(first) for line in words)
    return len(first) > 1 and alike > 0.9 * len(words)


def read_conll(file: InputFile, header: bool | None) -> Table:
    """CoNLL-U's columns have their standard names, and others a header's or else numbers."""
    rows = _rows(file.path, list(file.lines()))
    if not (words := list(filter(None, rows))):
        raise InputError(f"{file.path} has no rows")
    if header is None:
        header = _is_header(words[0], words[1:])
    names, about = column_names(words[0], header), "CoNLL with a header" if header else "CoNLL"
    if header:
        rows = [row for row in rows if row != words[0]]
        words = list(filter(None, rows))
    numbered = len(names) > 2 and all(row[0][0].isdigit() for row in words)
    if numbered and len(names) == len(_CONLLU):
        rows = [row for row in rows if not (row and _RANGE_OR_EMPTY_NODE.fullmatch(row[0]))]
        names, about, text, label = _CONLLU, "CoNLL-U", "form", "upos"
    else:
        columns = {name: Counter(row[at] for row in words) for at, name in enumerate(names)}
        text, label = _usual_columns(dict(list(columns.items())[numbered:]))
    sentences = [list(sentence) for filled, sentence in groupby(rows, bool) if filled]
    tags = {name: [[row[at] for row in s] for s in sentences] for at, name in enumerate(names)}
    return Table(file.path, tags, about, text, label)


def _rows(path: Path, text: list[str]) -> list[list[str]]:
    """The fields of each word, and none after a sentence."""
    # Where every word has a number before it, no word's line starts with #.
    filled = [line for line in text if line.strip()[:1] not in "#"]
    hashes_are_comments = all(map(_NUMBERED.match, filled[len(filled) > 1 :]))
    lines = [
        (number, _fields(line))
        for number, line in enumerate(text, 1)
        if not (_is_comment(line) or line.startswith("#" if hashes_are_comments else "-DOCSTART-"))
    ]
    widths = Counter(len(fields) for _, fields in lines if fields)
    width = max([2, *(usual for usual, _ in widths.most_common(1))])
    for number, fields in lines:
        if fields and len(fields) != width:
            raise InputError(
                f"{path}, line {number}: expected {width} fields with a word and its tag, "
                f"but found {len(fields)}"
            )
    return [fields for _, fields in lines]


def _is_header(first: list[str], others: list[list[str]]) -> bool:
    """It has the usual names, or names that no word below has as its tags."""
    if not others or any(map(is_entity_tag, first)):
        return False
    below = [Counter(row[at] for row in others if row != first) for at in range(len(first))]
    if any(name in column for name, column in list(zip(first, below, strict=True))[1:]):
        return False
    above_tags = any(len(others) > 10 * len(column) for column in below[1:])
    return above_tags or any(map(_WORD.fullmatch, first))


def _usual_columns(columns: dict[str, Counter[str]]) -> tuple[str, str]:
    """The words and the tags. Either is empty if that is not clear.

    The tags are the first column of entities, since GermEval's second holds nested ones. Chunks
    come before them in CoNLL-2003, and count only if there is nothing else.
    """
    marked = [name for name, tags in columns.items() if marks_entities(tags)]
    kinds = {name: {split_tag(tag)[1] for tag in columns[name]} - {""} for name in marked}
    label = min(marked, key=lambda name: (not kinds[name], "NP" in kinds[name]), default="")
    others = [name for name in columns if name != label] or [label]
    text = next(filter(_WORD.fullmatch, others), others[0])
    varied = [name for name in others if name != text and len(columns[name]) > 1]
    return text, label or (varied[0] if len(varied) == 1 else "")


def _fields(line: str) -> list[str]:
    """Only tabs and plain spaces separate, since a word may be another kind of space."""
    return [field for field in line.strip(" \t").split("\t" if "\t" in line else " ") if field]


def _is_comment(line: str) -> bool:
    """A hashtag, or a lone # with its tags, is a word."""
    return line.startswith("# ") and (" = " in line or line[2:3].islower())

"""Reading a labelled task from a training file and an evaluation file."""

import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from codistill.errors import InputError, abridged, logger, no_effect
from codistill.finetuning import labels
from codistill.finetuning.columns import Table, infer_label_column, infer_text_columns
from codistill.finetuning.config import TaskConfig, TaskKind
from codistill.finetuning.labels import as_list, as_text, counted
from codistill.finetuning.metrics import marks_entities
from codistill.finetuning.tables import read_table, stored_label_names

_MOST_CLASSES = 10_000
_TOTALS = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean)\s*:?\s*", re.IGNORECASE)
_COLA = re.compile(r"(?<![a-z])cola(?![a-z])|unacceptable", re.IGNORECASE)


@dataclass(frozen=True)
class Split:
    path: Path
    texts: list[list[str]]
    """For each row, one text, a pair, or the words of a tagged sentence."""
    labels: list[Any]
    """For each row, a class's name, a score, or a tag for each word."""
    about: str = ""
    """How its file was read."""

    def each_label(self) -> Iterator[Any]:
        for label in self.labels:
            yield from label if isinstance(label, list) else [label]


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    train: Split
    eval: Split
    label_names: list[str]
    """The model's outputs. Regression has one, named after its column."""
    text_columns: list[str]
    label_column: str
    metric: str
    """The name of the main measure."""

    def describe(self, most_labels: int = 4) -> str:
        counts, names = Counter(self.train.each_label()), self.label_names
        if self.kind == "regression":
            values = f"from {min(counts):g} to {max(counts):g}"
        else:
            values = f"with {len(names)} labels: {counted(counts, names, most_labels)}"
        return (
            f"{self.kind} of {' and '.join(map(repr, self.text_columns))} by "
            f"{self.label_column!r}, {values}; {len(self.train.texts):,} rows to train on and "
            f"{len(self.eval.texts):,} to evaluate, by {self.metric}"
        )


def read_task(config: TaskConfig) -> Task:
    """Whatever `config` leaves open is inferred from the training file."""
    first = read_table(path := config.train_file, config)
    given = config.text_column or ([first.text] if first.text else [])
    texts = [first.find(name, "--text_column") for name in given]
    if config.label_column:
        label = first.find(config.label_column, "--label_column")
    else:
        label = first.label or infer_label_column(first.columns, texts, path)
    texts = texts or infer_text_columns(first.columns, label, path)
    if label in texts:
        raise InputError(f"{label!r} cannot be both the --text_column and the --label_column")
    # A short file may not show that it lacks a header.
    headless = config.header is None and "--no_header" in first.about
    second = read_table(config.eval_file, replace(config, header=False) if headless else config)
    own, held_out = (_rows(table, texts, label) for table in (first, second))

    place, values = f"{path}: {label!r}", [row[-1] for row in (*own.values(), *held_out.values())]
    words, names = [row[0] for row in own.values()], list(config.label_names)
    names = names or stored_label_names(first, label)
    kind = config.task_type or labels.infer_kind(values[: len(own)], words, label, place)
    if kind == "tagging" and len(texts) > 1:
        raise InputError("tagging takes one --text_column")
    skipped = set(map(as_text, config.skip_labels))
    if kind == "classification" and not skipped and not {"-", "-1"} & set(names):
        skipped = labels.infer_skipped(Counter(map(as_text, values)), bool(names), place)
    readers: list[Callable[[Any], Any]]
    if kind == "regression":
        decimal = config.decimal or labels.infer_decimal(values, place)
        readers = [partial(_score, decimal=decimal)] * 2
    else:
        their_names = list(config.label_names) or stored_label_names(second, label) or names
        readers = [partial(_class, names=each) for each in (names, their_names)]
    train = _split(first, own, kind, readers[0], skipped)
    evaluation = _split(second, held_out, kind, readers[1], skipped)
    for split in (train, evaluation) if kind == "regression" else (train,):
        if len(set(split.each_label())) < 2:
            raise InputError(
                f"{split.path}: every row has the same {label!r}; check --label_column"
            )
    if kind == "regression" and {score for score in train.labels if score < 0} == {-1}:
        logger.warning(f"{place} has -1 as a score; if it means no label, give --skip_labels=-1")
    if getattr(config, flag := "label_names" if kind == "regression" else "decimal"):
        no_effect(flag, "the labels are scores" if kind == "regression" else "there are no scores")
    if kind == "tagging" and skipped:
        no_effect("skip_labels", "a word cannot be left out of its sentence")
    names = [label] if kind == "regression" else _label_names(train, evaluation, names, kind)
    return Task(kind, train, evaluation, names, texts, label, _metric(config, kind, train, names))


def _rows(table: Table, texts: list[str], label: str) -> dict[int, tuple[Any, ...]]:
    """Each row's texts and label, by its number. A last row of totals is left out."""
    own = [
        *(table.find(name, "--text_column") for name in texts),
        table.find(label, "--label_column"),
    ]
    rows = dict(enumerate(zip(*(table.columns[name] for name in own), strict=True), 1))
    *earlier, last = table.columns[own[-1]]
    cells = (str(column[-1]) for name, column in table.columns.items() if name != own[-1])
    unlike = bool(earlier) and last not in earlier
    if unlike and (any(map(_TOTALS.fullmatch, cells)) or labels.is_sum(last, earlier)):
        logger.warning(f"{table.path}: the last row, labelled {last!r}, is left out as totals")
        rows.popitem()
    return rows


def _split(
    table: Table,
    rows: dict[int, tuple[Any, ...]],
    kind: TaskKind,
    read: Callable[[Any], Any],
    skipped: set[str],
) -> Split:
    path, left_out, blank = table.path, Counter[str](), []
    split = Split(path, [], [], table.about)
    for number, (*parts, value) in rows.items():
        if skipped and (text := as_text(value)) in skipped:
            left_out[text] += 1
            continue
        try:
            if kind == "tagging":
                parts, tags = as_list(parts[0]), as_list(value)
                if len(parts) != len(tags):
                    raise InputError(f"it has {len(parts)} words but {len(tags)} tags")
            split.texts.append(texts := list(map(_text, parts)))
            split.labels.append(list(map(read, tags)) if kind == "tagging" else read(value))
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
        blank += [] if texts and all(map(str.strip, texts)) else [str(number)]
    if not split.texts:
        raise InputError(
            f"{path} has no label but {counted(left_out, list(left_out))}, as a published test "
            "set may; give an --eval_file with the same labels as the --train_file"
        )
    if len(blank) == len(split.texts):
        raise InputError(f"{path}: every row has an empty text; check --text_column")
    if blank:
        logger.warning(f"{path}: these rows have an empty text: {abridged(blank)}")
    if left_out:
        logger.warning(
            f"{path}: {left_out.total():,} row(s) are left out, as they have no label: "
            f"{counted(left_out, list(left_out))}; to keep them, give --skip_labels ''"
        )
    return split


def _text(value: Any) -> str:
    if value is None or isinstance(value, list | dict | bytes):
        raise InputError(f"expected text, but found {reprlib.repr(value)}; check --text_column")
    return str(value).encode(errors="replace").decode()  # JSON may hold half a surrogate pair.


def _class(value: Any, names: list[str]) -> str:
    if isinstance(value, dict) or value == [] or not (text := as_text(value)):
        raise _unfit("one label", value)
    if not names or (text in names and isinstance(value, str)):
        return text
    if not (text.isdecimal() and len(text) < 9 and int(text) < len(names)):
        raise InputError(f"the label {text} is not one of the {len(names)} that have names")
    return names[int(text)]


def _score(value: Any, decimal: str) -> float:
    if (score := labels.as_number(value, decimal)) is None:
        raise _unfit("a score", value)
    return score


def _unfit(wanted: str, value: Any) -> InputError:
    return InputError(
        f"expected {wanted}, but found {reprlib.repr(value)}; to leave such rows out, give "
        f"--skip_labels={reprlib.repr(as_text(value))}"
    )


def _label_names(train: Split, evaluation: Split, given: list[str], kind: TaskKind) -> list[str]:
    known = Counter(train.each_label())
    names = given or sorted(known)
    if not given and all(re.fullmatch(r"-?\d{1,9}", name) for name in names):
        names.sort(key=int)
        if kind == "tagging":
            logger.warning(
                f"{train.path} numbers its tags; for F1 over entities, give --label_names"
            )
    if len(names) > _MOST_CLASSES:
        raise InputError(f"{train.path} has over {_MOST_CLASSES:,} labels; check --label_column")
    spellings = Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        logger.warning(f"{train.path}: {abridged(alike)} differ only in case, but stay separate")
    if stray := labels.stray_labels(known, kind == "tagging" and marks_entities(known)):
        remedy = "; --skip_labels leaves their rows out" * (kind != "tagging")
        logger.warning(f"{train.path}: these may be stray labels: {counted(known, stray)}{remedy}")
    counts = Counter(evaluation.each_label())
    if unknown := sorted(counts.keys() - set(names)):
        fault = f"{evaluation.path} has labels that {train.path} lacks ({abridged(unknown)})"
        if len(unknown) == len(counts):
            raise InputError(f"{fault}, and no others; give an --eval_file with the same labels")
        logger.warning(f"{fault}; their {sum(map(counts.__getitem__, unknown)):,} count as wrong")
    return names


def _metric(config: TaskConfig, kind: TaskKind, train: Split, names: list[str]) -> str:
    """For tags, f1 is over entities."""
    offered = ["accuracy", "macro_f1", "matthews_correlation"]
    offered += ["f1"] * (len(names) == 2 or kind == "tagging")
    if kind == "regression":
        offered = ["spearman", "pearson"]
    if config.metric:
        if config.metric not in offered:
            raise InputError(f"--metric must be one of {', '.join(offered)} for this task")
        return config.metric
    if kind == "tagging" and marks_entities(Counter(train.each_label())):
        return "f1"
    is_cola = len(names) == 2 and _COLA.search(" ".join([*train.path.parts[-2:], *names]))
    return "matthews_correlation" if is_cola else offered[0]

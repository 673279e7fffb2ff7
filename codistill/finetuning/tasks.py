"""Reading a labelled task from a training file and an evaluation file."""

import json
import math
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codistill.data.text.columns import ColumnError, find_column
from codistill.data.text.records import read_records
from codistill.errors import InputError, abridged, logger
from codistill.finetuning.columns import Columns, infer_label_column, infer_text_columns
from codistill.finetuning.config import TaskConfig, TaskKind
from codistill.finetuning.conll import is_conll, read_conll
from codistill.finetuning.metrics import marks_entities
from codistill.storage.files import Encoding, content_suffix

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Split:
    path: Path
    texts: list[list[str]]
    """For each row, one text, a pair, or the words of a tagged sentence."""
    labels: list[Any]
    """For each row, a class's name, a score, or a tag for each word."""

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

    @property
    def metric(self) -> str:
        """The name of the usual measure."""
        if self.kind == "regression":
            return "spearman"
        return "f1" if self.kind == "tagging" and marks_entities(self.label_names) else "accuracy"

    def describe(self) -> str:
        labels = f" with {len(self.label_names)} labels ({abridged(self.label_names)})"
        return (
            f"{self.kind} of {' and '.join(map(repr, self.text_columns))} by "
            f"{self.label_column!r}{labels * (self.kind != 'regression')}; "
            f"{len(self.train.texts):,} rows to train on and {len(self.eval.texts):,} to evaluate"
        )


def read_task(config: TaskConfig) -> Task:
    """Whatever `config` leaves open is inferred from the training file."""
    path, encoding = config.train_file, Encoding(config.encoding, config.encoding_errors)
    columns, usual_text, usual_label = _read_columns(path, encoding)
    texts = [_find(columns, name, path, "--text_column") for name in config.text_column]
    if config.label_column:
        label = _find(columns, config.label_column, path, "--label_column")
    else:
        label = usual_label or infer_label_column(columns, texts, path)
    texts = texts or ([usual_text] if usual_text else infer_text_columns(columns, label, path))
    if label in texts:
        raise InputError(f"{label!r} cannot be both the --text_column and the --label_column")
    if not usual_label and (label in columns[label] or _looks_like_scores(label, columns[label])):
        raise InputError(
            f"{path} seems to have no header, since {label!r} is a label; "
            "add a first line that names the columns"
        )
    kind = config.task_type or _infer_kind(columns[label], f"{path}: {label!r}")
    if kind == "tagging" and len(texts) > 1:
        raise InputError("tagging takes one --text_column")
    names = list(config.label_names) or _stored_label_names(path, label)
    train = _split(path, columns, texts, label, kind, names)
    held_out = _read_columns(config.eval_file, encoding)[0]
    their_names = list(config.label_names) or _stored_label_names(config.eval_file, label) or names
    evaluation = _split(config.eval_file, held_out, texts, label, kind, their_names)
    if len(set(train.each_label())) < 2:
        raise InputError(f"{path}: every row has the same {label!r}; check --label_column")
    names = [label] if kind == "regression" else _label_names(train, evaluation, names)
    return Task(kind, train, evaluation, names, texts, label)


def _read_columns(path: Path, encoding: Encoding) -> tuple[Columns, str, str]:
    """The columns, with those that the format itself sets aside for the text and the labels."""
    records: list[dict[str, Any]]
    if is_conll(path, encoding):
        records, text, label = read_conll(path, encoding)
    else:
        records, text, label = list(read_records(path, encoding)), "", ""
    if not records:
        raise InputError(f"{path} has no rows")
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}, text, label


def _find(columns: Columns, name: str, path: Path, flag: str) -> str:
    try:
        return list(columns)[find_column(list(columns), name, path)]
    except ColumnError as error:
        raise InputError(f"{error}; check {flag}") from error


def _stored_label_names(path: Path, column: str) -> list[str]:
    """Hugging Face's Parquet files number their labels, and keep the names in the schema."""
    if content_suffix(path) != ".parquet" or path.suffix.lower() != ".parquet":
        return []
    from pyarrow.parquet import read_schema

    try:
        feature = json.loads(read_schema(path).metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    except (KeyError, TypeError, ValueError):
        return []


def _as_text(value: Any) -> str:
    """One spelling for a label, so that 1, 1.0 and "1" are the same class."""
    text = "" if value is None or value != value else str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", text))


def _looks_like_scores(name: str, values: Sequence[Any]) -> bool:
    return all(_NUMBER.fullmatch(_as_text(value)) for value in (name, *values)) and "." in name


def _infer_kind(values: Sequence[Any], place: str) -> TaskKind:
    if isinstance(values[0], list):
        return "tagging"
    distinct = set(map(_as_text, values)) - {""}
    numbers = {text for text in distinct if _NUMBER.fullmatch(text)}
    # A stray "n/a" among scores is an error in its row, not a sign that these are classes.
    if 2 * len(numbers) > len(distinct) and any("." in text for text in numbers):
        return "regression"
    commas = [text for text in numbers if "," in text]
    if commas or len(distinct) > max(20, len(values) / 2):
        cause = f"values such as {min(commas)!r}" if commas else f"{len(distinct):,} values"
        raise InputError(
            f"{place} has {cause}, which may be classes or scores; "
            "give --task_type classification or regression, or another --label_column"
        )
    return "classification"


def _split(
    path: Path, columns: Columns, texts: list[str], label: str, kind: TaskKind, names: list[str]
) -> Split:
    own = [_find(columns, name, path, "--text_column") for name in texts]
    own.append(_find(columns, label, path, "--label_column"))
    split = Split(path, [], [])
    for number, (*parts, value) in enumerate(zip(*(columns[n] for n in own), strict=True), 1):
        try:
            if kind == "tagging":
                words, tags = (_as_list(each) for each in (parts[0], value))
                if len(words) != len(tags):
                    raise InputError(f"it has {len(words)} words but {len(tags)} tags")
                split.texts.append(list(map(_text, words)))
                split.labels.append([_class(tag, names) for tag in tags])
            else:
                split.texts.append(list(map(_text, parts)))
                split.labels.append(_score(value) if kind == "regression" else _class(value, names))
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
    if not any(True for _ in split.each_label()):
        raise InputError(f"{path} has no tagged words")
    blank = [n for n, row in enumerate(split.texts, 1) if not (row and all(map(str.strip, row)))]
    if len(blank) == len(split.texts):
        raise InputError(f"{path}: every row has an empty text; check --text_column")
    if blank:
        logger.warning(f"{path}: these rows have an empty text: {abridged(map(str, blank))}")
    return split


def _as_list(value: Any) -> list[Any]:
    """A table that has no lists separates words and tags by spaces."""
    return value if isinstance(value, list) else _text(value).split()


def _text(value: Any) -> str:
    if value is None or isinstance(value, list | dict | bytes):
        raise InputError(f"expected text, but found {reprlib.repr(value)}; check --text_column")
    return str(value).encode(errors="replace").decode()  # JSON may hold half a surrogate pair.


def _class(value: Any, names: list[str]) -> str:
    if isinstance(value, list | dict) or not (text := _as_text(value)):
        raise InputError(f"expected one label, but found {reprlib.repr(value)}")
    if not names or (text in names and isinstance(value, str)):
        return text
    if not (text.isdecimal() and len(text) < 9 and int(text) < len(names)):
        raise InputError(f"the label {text} is not one of the {len(names)} that have names")
    return names[int(text)]


def _score(value: Any) -> float:
    text = _as_text(value)
    if not _NUMBER.fullmatch(text) or not math.isfinite(score := float(text.replace(",", "."))):
        raise InputError(f"expected a score, but found {reprlib.repr(value)}")
    return score


def _label_names(train: Split, evaluation: Split, given: list[str]) -> list[str]:
    names = given or sorted(set(train.each_label()))
    if not given and all(re.fullmatch(r"-?\d{1,9}", name) for name in names):
        names.sort(key=int)
    if len(names) > _MOST_CLASSES:
        raise InputError(f"{train.path} has over {_MOST_CLASSES:,} labels; check --label_column")
    spellings = Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        logger.warning(f"{train.path}: {abridged(alike)} differ only in case, but stay separate")
    known = Counter(train.each_label())
    if known.total() > 20 * len(known) and (rare := [n for n in known if known[n] == 1]):
        logger.warning(f"{train.path}: these labels occur only once: {abridged(map(repr, rare))}")
    counts = Counter(evaluation.each_label())
    if unknown := sorted(counts.keys() - set(names)):
        fault = f"{evaluation.path} has labels that {train.path} lacks ({abridged(unknown)})"
        if len(unknown) == len(counts):
            raise InputError(f"{fault}, and no others; give an --eval_file with the same labels")
        logger.warning(f"{fault}; their {sum(map(counts.__getitem__, unknown)):,} count as wrong")
    return names

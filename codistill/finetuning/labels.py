"""What a column of labels means: classes, scores or tags, and which of them are no labels."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from codistill.errors import InputError, abridged, logger
from codistill.finetuning.config import TaskKind
from codistill.finetuning.metrics import is_entity_tag

_NUMBERS = {
    name: re.compile(
        rf"[$€£]?[-+]?([1-9]\d{{0,2}}([{group}\s'’]\d\d)*([{group}\s'’]\d{{3}})+|\d+|(?=.\d))"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?\s?[%$€£]?"
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
_ITEM = re.compile(r""" '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | -?\d+ """, re.VERBOSE)
_PRINTED_LIST = re.compile(rf"\[ (?:(?:{_ITEM.pattern}) [,\s]*+)*+ \]", re.VERBOSE)
_WHOLE = re.compile(r"^(-?\d+)(\.0+|,00?)?([eE]\+?0+)?$")
_SCORES = re.compile(r"score|rating|similarity|stars", re.IGNORECASE)
_CLASSES = re.compile(r"class|category|intent|code", re.IGNORECASE)
_MISSING = re.compile(r"\?|#?n/a|nan|null", re.IGNORECASE)


def as_text(value: Any) -> str:
    """One spelling for a label, so that 1, 1.0, "1" and ["1"] are the same class."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    text = "" if value is None or value != value else str(value).strip()
    return _WHOLE.sub(r"\1", unicodedata.normalize("NFC", text))


def as_list(value: Any) -> list[Any]:
    """A table that has no lists separates their items by spaces, or prints them as Python does."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if _PRINTED_LIST.fullmatch(value):
        try:
            return [ast.literal_eval(item) for item in _ITEM.findall(value)]
        except SyntaxError:
            pass
    return value.split()


def as_number(value: Any, decimal: str) -> float | None:
    text = str(value).strip().replace("−", "-")
    if type(value) in (int, float):
        decimal = "point"
    if not _NUMBERS[decimal].fullmatch(text):
        return None
    plain = re.sub(r"[\s'’%$€£]", "", text).replace("," if decimal == "point" else ".", "")
    number = float(plain.replace(",", ".")) / (100 if "%" in text else 1)
    return number if math.isfinite(number) else None


def is_sum(last: Any, earlier: Sequence[Any]) -> bool:
    for mark in _NUMBERS:
        if (total := as_number(last, mark)) and len(earlier) > 5:
            numbers = (as_number(value, mark) or 0 for value in earlier)
            if math.isclose(total, sum(numbers), rel_tol=1e-3):
                return True
    return False


def infer_decimal(values: Sequence[Any], place: str) -> str:
    """The mark with which more of them are numbers."""
    texts = {value.strip() for value in values if isinstance(value, str)}
    point, comma = ({t for t in texts if as_number(t, mark) is not None} for mark in _NUMBERS)
    marks = {",", "."} if any(len(text) == 3 and text.isdecimal() for text in point) else {","}
    if point == comma and (unclear := [text for text in point if marks & set(text)]):
        raise InputError(
            f"{place} has {min(unclear)!r}, which may have thousands or decimals; "
            "give --decimal point or --decimal comma"
        )
    return "comma" if len(comma) > len(point) else "point"


def infer_kind(values: Sequence[Any], texts: Sequence[Any], column: str, place: str) -> TaskKind:
    sizes = [(len(as_list(a)), len(as_list(b))) for a, b in zip(texts[:999], values, strict=False)]
    lists = isinstance(texts[0], list) and isinstance(values[0], list)
    if lists or (max(sizes)[0] > 1 and sum(a == b for a, b in sizes) > 0.9 * len(sizes) > 0.9):
        return "tagging"
    counts = Counter(filter(None, map(as_text, values)))
    numbers = {t for t in counts if any(as_number(t, mark) is not None for mark in _NUMBERS)}
    numeric, named = 2 * len(numbers) > len(counts), _SCORES.search(column)
    if not named and (several := _several_labels(counts, numeric)):
        raise InputError(
            f"{place} gives a row several labels, as in {several!r}, but a model learns one; give "
            "--task_type classification to make each set a class"
            + ", or regression if these are scores"
            * numeric
        )
    # A stray "n/a" among scores is an error in its row, not a sign that these are classes.
    fractions = {text: counts[text] for text in numbers if not text.lstrip("+-").isdecimal()}
    if numeric and 20 * sum(fractions.values()) > len(values) and not _CLASSES.search(column):
        return "regression"
    if (numeric and fractions) or len(counts) > max(20, len(values) / 2):
        cause = f"values such as {min(fractions)!r}" if fractions else f"{len(counts):,} values"
        raise InputError(
            f"{place} has {cause}, which may be classes or scores; "
            "give --task_type classification or regression, or another --label_column"
        )
    if "O" in counts and any(is_entity_tag(tag) and tag[1:2] == "-" for tag in counts):
        raise InputError(
            f"{place} tags one word a row; save the file as .conll, with tabs between the "
            "columns and a blank line after each sentence"
        )
    if numeric and named and len(counts) > 2:
        logger.warning(f"{place} is taken for classes; for scores, give --task_type regression")
    return "classification"


def _several_labels(counts: Counter[str], numeric: bool) -> str | None:
    """A label that is a list of others, as "a,b" is beside "a" and "b", or "a,c" and "b,c"."""
    parts = {text: re.split(r"\s*[,;|]\s*", text) for text in counts}
    uses = Counter(part for each in parts.values() for part in set(each))
    joined = [text for text in counts if len(parts[text]) > 1]
    if numeric:  # A decimal comma joins digits too.
        found = [text for text in joined if all(part in counts for part in parts[text])]
        halves = all(text.endswith(",5") for text in joined)
        return min(found) if len(found) > 0.8 * len(joined) and not halves else None
    found = [text for text in joined if all(uses[part] > 1 for part in parts[text])]
    for text in counts:
        if len(items := as_list(text)) > 1 and (text[0] == "[" or counts.keys() >= set(items)):
            found.append(text)
    return min(found, default=None)


def infer_skipped(counts: Counter[str], named: bool, place: str) -> set[str]:
    """SNLI has - where its annotators did not agree, and Hugging Face's copies have -1."""
    others = counts.keys() - {"-", "-1"}
    if len(others) < 2 or any(text.startswith(("-", "+")) for text in others):
        return set()
    if "-1" in counts and others == {"0", "1"} and not named and counts["-1"] > counts.total() / 10:
        logger.warning(f"{place} has -1 as a class; if it means no label, give --skip_labels=-1")
        return set()
    return counts.keys() - others


def stray_labels(counts: Counter[str], entities: bool) -> list[str]:
    """Those that occur once, mean a missing value, or are unlike nearly all the others."""
    usual = is_entity_tag if entities else lambda text: text.lstrip("-").isdecimal()
    unlike = {text for text in counts if not usual(text)}
    unlike = unlike if 2 * len(unlike) < len(counts) else set()
    once = 1 if counts.total() > 2 * len(counts) else 0
    return [t for t in sorted(counts) if counts[t] == once or t in unlike or _MISSING.fullmatch(t)]


def counted(counts: Counter[str], names: Sequence[str], most: int = 4) -> str:
    return abridged((f"{name!r} ({counts[name]:,})" for name in names), most)

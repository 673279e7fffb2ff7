"""A task file's columns, and inferring which hold the text and which the labels."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from codistill.data.text.columns import ColumnError, find_column, folded
from codistill.errors import InputError, abridged

Columns = Mapping[str, Sequence[Any]]

_TEXT = re.compile(
    r"(text|sentence|question)([ _]?[12ab])?|#[12] string|premise|hypothesis|passage|query|"
    r"tokens?|words?|form"
)
_SECOND_TEXT = re.compile(r"(\D2|[ _]b)$|#2|hypothesis")
# The first of these patterns that any column has decides.
_LABELS = (
    re.compile(r"(gold[ _])?labels?"),
    re.compile(
        r"category|class|intent|sentiment|target|quality|is_duplicate|rating|similarity|"
        r"(\w+[ _])?score|(ner?[ _])?tags?|ner?|upos"
    ),
)
_IDENTIFIER = re.compile(r"(.*[ _])?(id|idx|index)|unnamed: \d+|")


class Table(NamedTuple):
    path: Path
    columns: Columns
    about: str
    """How it was read."""
    text: str = ""
    label: str = ""
    """Any columns that the format itself sets aside for these."""

    def find(self, name: str, flag: str) -> str:
        """The column that has this name, or else this number from 1."""
        names = list(self.columns)
        if name not in names and name in map(str, range(1, len(names) + 1)):
            return names[int(name) - 1]
        try:
            return names[find_column(names, name, self.path)]
        except ColumnError as error:
            raise InputError(f"{error}; check {flag}") from error


def column_names(first_row: Sequence[str], header: bool) -> list[str]:
    """Those that have no name of their own are numbered from 1."""
    names = [name.strip() for name in first_row]
    return [n if header and n not in names[:at] else str(at + 1) for at, n in enumerate(names)]


def is_usual_name(name: str) -> bool:
    return any(pattern.fullmatch(folded(name)) for pattern in (_TEXT, *_LABELS))


def infer_label_column(columns: Columns, texts: Sequence[str], path: Path) -> str:
    """Go by the names, or else take the only column that is neither text nor an identifier."""
    others = [name for name in columns if name not in texts]
    unnamed = [
        name
        for name in others
        if not (_IDENTIFIER.fullmatch(folded(name)) or _TEXT.fullmatch(folded(name)))
        and (texts or not _is_prose(columns[name]))
    ]
    named = ([name for name in others if pattern.fullmatch(folded(name))] for pattern in _LABELS)
    found = next(filter(None, named), unnamed)
    if len(found) != 1:
        marks = [name for name in found if set(map(str, columns[name])) <= {"0", "1"}]
        several = "; a row cannot have several labels" * (len(marks) > 1)
        raise _unclear(path, "the labels", columns, f"--label_column{several}")
    return found[0]


def infer_text_columns(columns: Columns, label: str, path: Path) -> list[str]:
    """Go by the names and by the content. A name alone cannot rule out a second text."""
    others = [name for name in columns if name != label and not _IDENTIFIER.fullmatch(folded(name))]
    named = [name for name in others if _TEXT.fullmatch(folded(name))]
    prose = [name for name in others if name not in named and _is_prose(columns[name])]
    if label and isinstance(columns[label][0], list):
        lists = [name for name in named if isinstance(columns[name][0], list)]
        named, prose = (lists, []) if lists else (named, prose)
    found = others if len(others) == 1 else named or prose
    if len(found) not in (1, 2) or (len(named) == 1 and prose):
        raise _unclear(path, "the text", columns, "--text_column")
    found = sorted(found, key=lambda name: folded(name) != "query")
    return sorted(found, key=lambda name: bool(_SECOND_TEXT.search(folded(name))))


def _is_prose(values: Sequence[Any]) -> bool:
    """Whether most values have several words, or a script without spaces, and few repeat."""
    texts = [text for text in values if isinstance(text, str)]
    wordy = [text for text in texts if " " in text.strip() or not text.isascii()]
    return 2 * len(wordy) > len(values) and 3 * len(set(wordy)) > len(values)


def _unclear(path: Path, what: str, columns: Columns, flag: str) -> InputError:
    names = (f"{name[:40]!r} ({reprlib.repr(values[0])})" for name, values in columns.items())
    return InputError(
        f"{path} has the columns {abridged(names, most=20)}, and it is not clear which holds "
        f"{what}; name it with {flag}"
    )

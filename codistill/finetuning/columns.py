"""Inferring which of a table's columns hold the text, and which the labels."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from codistill.data.text.columns import folded
from codistill.errors import InputError, abridged

Columns = Mapping[str, Sequence[Any]]

_TEXT = re.compile(
    r"(text|sentence|question)([ _]?[12ab])?|#[12] string|premise|hypothesis|passage|tokens|words"
)
_SECOND_TEXT = re.compile(r"(2|[ _]b)$|#2|hypothesis")
# The first of these patterns that any column has decides.
_LABELS = (
    re.compile(r"(gold[ _])?labels?"),
    re.compile(
        r"category|class|intent|sentiment|target|quality|is_duplicate|rating|similarity|"
        r"(\w+[ _])?score|(ner[ _])?tags?|upos"
    ),
)
_IDENTIFIER = re.compile(r"(.*[ _])?(id|idx|index)|unnamed: \d+|")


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
        raise _unclear(path, "the labels", columns, "--label_column")
    return found[0]


def infer_text_columns(columns: Columns, label: str, path: Path) -> list[str]:
    """Go by the names and by the content. A name alone cannot rule out a second text."""
    others = [name for name in columns if name != label and not _IDENTIFIER.fullmatch(folded(name))]
    named = [name for name in others if _TEXT.fullmatch(folded(name))]
    prose = [name for name in others if name not in named and _is_prose(columns[name])]
    if isinstance(columns[label][0], list):
        named, prose = [name for name in named if isinstance(columns[name][0], list)], []
    found = others if len(others) == 1 else named or prose
    if len(found) not in (1, 2) or (len(named) == 1 and prose):
        raise _unclear(path, "the text", columns, "--text_column")
    return sorted(found, key=lambda name: bool(_SECOND_TEXT.search(folded(name))))


def _is_prose(values: Sequence[Any]) -> bool:
    """Whether most values have several words, or a script without spaces, and few repeat."""
    texts = [text for text in values if isinstance(text, str)]
    wordy = [text for text in texts if " " in text.strip() or not text.isascii()]
    return 2 * len(wordy) > len(values) and 3 * len(set(wordy)) > len(values)


def _unclear(path: Path, what: str, columns: Columns, flag: str) -> InputError:
    names = abridged((repr(name[:40]) for name in columns), most=20)
    return InputError(
        f"{path}: it is not clear which column holds {what}; name it with {flag} "
        f"(the header has {names})"
    )

"""Matching the columns that were asked for with those that a file has."""

from collections.abc import Sequence

from codistill.errors import InputError, abridged


class ColumnError(InputError):
    """A column is missing or unfit. The caller knows which flag names another."""


def folded(name: str) -> str:
    return name.strip().casefold()


def find_column(names: Sequence[str], wanted: str, place: object) -> int:
    """The position of `wanted`, or else of the name that differs from it in case or spacing."""
    found = [at for at, name in enumerate(names) if name == wanted]
    found = found or [at for at, name in enumerate(names) if folded(name) == folded(wanted)]
    if len(found) != 1:
        fault = "several columns are" if found else "no column is"
        has = abridged((" ".join(name.split())[:40] for name in names), most=20) or "none"
        raise ColumnError(f"{place}: {fault} named {wanted!r} (it has {has})")
    return found[0]

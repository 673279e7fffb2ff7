"""How the package tells a user that something is wrong."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A fault that the user can fix. Commands print its message without a traceback."""


def notice(message: str) -> None:
    """Say something that does not stop the work."""
    sys.stderr.write(f"codistill: {message}\n")  # One write, so that ranks do not interleave.
    sys.stderr.flush()


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing if no known word is close."""
    close = get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def abridged(names: Iterable[str], most: int = 4) -> str:
    """A list short enough for a one-line message."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more

"""How the package tells a user that something is wrong."""

import logging
import re
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor
from difflib import get_close_matches
from functools import cache

logger = logging.getLogger("codistill")

MEMORY_REMEDY = (
    "raise --gradient_accumulation_steps, add --checkpoint_activations, shard with --fsdp, or "
    "choose a smaller --config_file or --num_ranks"
)
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|std::bad_alloc|ALLOC_FAILED")


class InputError(ValueError):
    """A fault that the user can fix. Commands print its message without a traceback."""


class Diverged(InputError):
    """A model gave values that are not finite."""


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


def no_effect(flag: str, reason: str) -> None:
    logger.warning(f"--{flag}: no effect, since {reason}")


def explain(error: BaseException, memory_remedy: str = MEMORY_REMEDY) -> str | None:
    """One line for a fault of the input or of the machine. None means that it is a bug of ours."""
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, InputError | OSError):
        return text
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return f"out of memory; {memory_remedy}"
    if isinstance(error, BrokenExecutor) or re.match(r"DataLoader worker \(pid", text):
        return (
            "a worker process was killed, perhaps for lack of memory; run the same command again, "
            "or lower --num_workers"
        )
    return None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing if no known word is close."""
    close = get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def abridged(names: Iterable[str], most: int = 4) -> str:
    """A list short enough for a one-line message."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more

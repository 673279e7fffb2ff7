"""Records where the host waits for the device. A rank prints its syncs, and the test reads them."""

import ctypes
import json
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_PREFIX = "host syncs: "
# Functions that only copy. Their syncs count as their callers'.
_HELPERS = {"send", "to_host"}
# Each thread has its own, so a thread that saves or sends in the background may wait.
_recorded = ContextVar("recorded", default=None)


class Sync(NamedTuple):
    function: str
    """The innermost of codistill's on the stack, with its class but not its module."""
    kind: str
    """One of: copy to host, copy to device, read a value, read a shape, synchronize."""


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def listener(kind):
    if (recorded := _recorded.get()) is not None:
        functions = (
            frame.f_code.co_qualname.partition(".<locals>")[0]
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").partition(".")[0] == "codistill"
            and frame.f_code.co_qualname not in _HELPERS
        )
        recorded.append(Sync(next(functions, "outside codistill"), kind.decode()))


@contextmanager
def recording():
    """Print one line with this thread's syncs within the context, even if there were none."""
    token = _recorded.set(recorded := [])
    try:
        yield
    finally:
        _recorded.reset(token)
    print(_PREFIX + json.dumps(recorded), flush=True)


def recordings(output):
    """For each recording in a job's output, how often each sync happened."""
    lists = (line.partition(_PREFIX)[2] for line in output.splitlines() if _PREFIX in line)
    return [Counter(map(Sync._make, json.loads(each))) for each in lists]

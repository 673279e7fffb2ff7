"""Facts about the machine that need no torch."""

import os


def available_cores() -> int:
    """The cores that this process may use, which under a scheduler is not all of them."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

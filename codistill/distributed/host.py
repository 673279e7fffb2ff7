"""The machine, as far as it needs no torch."""

import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SETTLE_SECONDS = 0.1
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def available_cores() -> int:
    """The cores that this process may use, which under a scheduler is not all of them."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the stack, as Ctrl-C does, so that scratch files go."""
    numbers = signal.SIGTERM, signal.SIGHUP
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def end_with_parent() -> None:
    """A worker that outlived a killed rank would keep its sockets open, and hide its death."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def is_amd() -> bool:
    with suppress(OSError), open("/proc/cpuinfo") as about:
        return "AuthenticAMD" in about.read(1000)
    return False


def reuse_freed_memory() -> None:
    """Have glibc keep what a step frees. Otherwise the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def limit_kernel_caches() -> None:
    """oneDNN keeps a kernel for each shape, and every batch has new shapes.

    A step needs a few dozen; the default of 1,024 holds a gigabyte that is never used again.
    This must run before the first such product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def child_environment() -> dict[str, str]:
    """For a new interpreter that must find the same modules as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def settle_before_fork() -> None:
    """Let Gloo's threads finish with the last collective.

    To free its tensors, such a thread registers with the interpreter, under a lock and without the
    GIL. In Python 3.11, a child that is forked at that moment waits for the lock for ever.
    """
    time.sleep(_SETTLE_SECONDS)
    sys._current_frames()  # This takes the lock, and so outwaits a thread that was interrupted.

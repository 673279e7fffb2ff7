"""Writing local files that are whole or absent, and keeping other jobs out of a folder."""

import errno
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from codistill.errors import InputError, logger
from codistill.storage.urls import is_url

SETTLE_SECONDS = 5
"""How long a network file system may take to show a new file, or to free a dead job's lock."""


def remove_scratch(path: Path) -> None:
    """Remove a file or a whole folder that only this program writes, as in its cache."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network mounts refuse this, for folders above all.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Put `path` in any error, since that of a failed `write` names no file."""
    try:
        yield
    except OSError as error:
        if is_url(error.filename):  # A download failed, and not the disk.
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            scratch.touch()
            usual_mode = scratch.stat().st_mode
            yield scratch
            with suppress(OSError):  # safetensors writes for the owner alone.
                scratch.chmod(usual_mode)
            sync(scratch)
            scratch.replace(path)
            sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


@contextmanager
def safetensors_path(path: Path) -> Iterator[str]:
    """A name by which safetensors can open `path`, though it takes only names that are UTF-8."""
    try:
        with path.open("rb") as file:
            yield f"/dev/fd/{file.fileno()}"
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


@contextmanager
def lock(path: Path, refusal: str) -> Iterator[None]:
    """The system frees the lock when its holder dies, however it dies."""
    folder = path.parent
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Forks do not inherit this kind.
                break
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    logger.warning(
                        f"{folder} cannot be locked ({error.strerror}); run one job at a time"
                    )
                    break
                if time.monotonic() > deadline:
                    raise InputError(refusal) from None
                time.sleep(0.2)
        if not os.fstat(file.fileno()).st_nlink:  # Its holder has finished, and removed it.
            raise InputError(refusal)
        yield


@contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """Wait for a lock that keeps out other threads as well as other processes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def await_file(path: Path, patience: float = SETTLE_SECONDS) -> bool:
    """Whether a file that another rank has just made can be seen from here."""
    deadline = time.monotonic() + patience
    while path not in path.parent.glob(path.name):  # Listing refreshes what NFS has cached.
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True

"""A command in a process of its own, with its output and its errors brought back to the caller.

A job sets signal handlers, seeds and process groups, and leaves at once if a collective hangs.
None of that may happen in the caller's process, which could be a notebook's kernel.
"""

import codecs
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, TextIO

import psutil

from codistill.cli import main
from codistill.distributed.host import child_environment
from codistill.errors import InputError

_POLL_SECONDS = 0.1
_KEPT_CHARACTERS = 20_000
_ERROR = re.compile(r"codistill: error(?: on rank \d+)?: (.*)")


class _Relay:
    """Copies a growing file to a stream. Unlike a pipe, a file outlives the process that reads."""

    def __init__(self, file: IO[bytes], stream: TextIO) -> None:
        self.file, self.stream, self.offset, self.tail = file, stream, 0, ""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> None:
        while data := os.pread(self.file.fileno(), 1 << 16, self.offset):
            self.offset += len(data)
            text, encoding = self.decoder.decode(data), self.stream.encoding or "utf-8"
            self.tail = (self.tail + text)[-_KEPT_CHARACTERS:]
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()


def run_command(command: str, words: Sequence[str]) -> None:
    env = child_environment() | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    argv = [sys.executable, "-m", __name__, command, *words]
    with TemporaryFile("a+b") as out, TemporaryFile("a+b") as err:
        relays = _Relay(out, sys.stdout), _Relay(err, sys.stderr)
        # In a session of its own, it gets an interrupt only once: from us.
        with subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=out, stderr=err, env=env, start_new_session=True
        ) as child:
            try:
                _follow(child, relays)
            except KeyboardInterrupt:
                child.terminate()
                _follow(child, relays)
                raise
            finally:
                _kill(child)
    if status := child.returncode:
        explained = _ERROR.search(relays[1].tail)
        if explained and status == 2:
            raise InputError(explained[1])
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        last_words = "\n".join(relays[1].tail.splitlines()[-20:])
        raise RuntimeError(f"codistill {command} {ending}\n{last_words}".strip())


def _follow(child: subprocess.Popen, relays: Sequence[_Relay]) -> None:
    ended = False
    while not ended:
        with suppress(subprocess.TimeoutExpired):
            ended = child.wait(_POLL_SECONDS) is not None
        for relay in relays:
            relay.copy()


def _kill(child: subprocess.Popen) -> None:
    """End it, if it is still running, and any ranks that it has started."""
    if child.poll() is None:
        job = psutil.Process(child.pid)
        for process in (job, *job.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _stop_with_caller() -> None:
    """Standard input closes when the caller dies. The job then saves a snapshot and stops."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_caller, daemon=True).start()
    main()

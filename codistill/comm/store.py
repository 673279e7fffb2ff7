"""Weights as files in a shared folder, written and read beside training.

A file is safetensors with two byte tensors: `weights`, as `codec` encodes them, and `about`, a
JSON object. Nothing that happens to the folder raises an error or holds up the caller.
"""

import atexit
import json
import os
import threading
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from codistill.comm.formats import WeightFormat
from codistill.utils.errors import logger
from codistill.utils.storage import atomic

FORMAT_VERSION = 1
_HEADER_ROOM = 1 << 16
_EXIT_SECONDS = 10.0


class WeightMessage(NamedTuple):
    weights: np.ndarray
    weight_format: WeightFormat
    checksum: int


class Expected(NamedTuple):
    """What a team's file must be like."""

    model: str
    """A digest of its weights' names and shapes, and of the user's tag."""
    sizes: Mapping[WeightFormat, int]


class WeightStore:
    """Held by the leader of a team."""

    def __init__(self, folder: Path, team: int, expected: Mapping[int, Expected]) -> None:
        self.folder, self.team, self.expected = folder, team, expected
        self._writer, self._reader = _BackgroundWorker("publish"), _BackgroundWorker("fetch")
        self._seen: dict[int, tuple[int, ...]] = {}
        self._arrived: dict[int, WeightMessage] = {}
        self._troubles: dict[int, str | None] = {}

    def publish(self, weights: np.ndarray, weight_format: WeightFormat, step: int) -> None:
        write = partial(self._write, weights, weight_format, step)
        self._writer.submit(partial(self._attempt, self.team, write, "cannot publish"))

    def withdraw(self) -> None:
        remove = partial(self._path(self.team).unlink, missing_ok=True)
        self._writer.submit(partial(self._attempt, self.team, remove, "cannot remove"))

    def collect(self) -> dict[int, WeightMessage]:
        """What has been read since the last call. This also starts another look."""
        messages = {team: self._arrived.pop(team) for team in list(self._arrived)}
        self._reader.submit(self._look)
        return messages

    def _path(self, team: int) -> Path:
        return self.folder / f"team.{team}.safetensors"

    def _attempt(self, team: int, action: Callable[[], None], failure: str) -> None:
        """Warn of a fault once, and again only if it changes or comes back."""
        trouble = None
        try:
            action()
        except (OSError, _Unusable) as error:
            trouble = f"{failure} {self._path(team)}: {getattr(error, 'strerror', None) or error}"
            if trouble != self._troubles.get(team):
                logger.warning(f"warning: {trouble}; training goes on")
        self._troubles[team] = trouble

    def _write(self, weights: np.ndarray, weight_format: WeightFormat, step: int) -> None:
        about = {
            "format": FORMAT_VERSION,
            "team": self.team,
            "step": step,
            "model": self.expected[self.team].model,
            "weight_format": weight_format,
            "crc32": zlib.crc32(weights.data),
        }
        text = np.frombuffer(json.dumps(about).encode(), np.uint8)
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic(self._path(self.team)) as scratch:
            scratch.write_bytes(save({"about": text, "weights": weights}))

    def _look(self) -> None:
        for team in self.expected.keys() - {self.team}:
            self._attempt(team, partial(self._read, team), "ignoring")

    def _read(self, team: int) -> None:
        # Read whole, not mapped: a mapped file that someone cuts short kills the process.
        with suppress(FileNotFoundError), self._path(team).open("rb") as file:
            status = os.fstat(file.fileno())
            version = status.st_ino, status.st_size, status.st_mtime_ns
            if self._seen.get(team) != version:
                content = file.read(max(self.expected[team].sizes.values()) + _HEADER_ROOM)
                self._seen[team] = version
                self._arrived[team] = _parse(content, team, self.expected[team])


class _Unusable(Exception):
    pass


def _parse(content: bytes, team: int, expected: Expected) -> WeightMessage:
    try:
        tensors = load(content)
        about, weights = json.loads(tensors["about"].tobytes()), tensors["weights"]
        if about["format"] > FORMAT_VERSION:
            raise _Unusable("a newer codistill wrote it")
        if about["team"] != team:
            raise _Unusable(f"team {about['team']} wrote it")
        if about["model"] != expected.model:
            raise _Unusable(f"it has another model or vocabulary than team {team} should")
        message = WeightMessage(weights, about["weight_format"], about["crc32"])
        whole = weights.dtype == np.uint8 and weights.shape == (expected.sizes[message[1]],)
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise _Unusable("it is half-written, or is not this run's weights") from None
    if not whole or zlib.crc32(weights.data) != message.checksum:
        raise _Unusable("it fails its checksum")
    return message


class _BackgroundWorker:
    """A thread that runs the latest task it was given, and drops any that it fell behind on.

    It is a daemon, so that a folder that hangs cannot keep the process alive.
    """

    def __init__(self, name: str) -> None:
        self._changed = threading.Condition()
        self._next: Callable[[], None] | None = None
        self._busy = False
        threading.Thread(target=self._serve, name=name, daemon=True).start()
        atexit.register(self._finish)

    def submit(self, task: Callable[[], None]) -> None:
        with self._changed:
            self._next = task
            self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                while self._next is None:
                    self._changed.wait()
                task, self._next, self._busy = self._next, None, True
            task()
            del task

    def _finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._busy or self._next), _EXIT_SECONDS)

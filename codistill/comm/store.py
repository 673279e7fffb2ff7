"""Each team's latest weights as a file in a bucket, written and read beside training.

Nothing that happens to the bucket raises an error or holds up the caller.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from codistill.comm.formats import WeightFormat
from codistill.comm.messages import HEADER_ROOM, UnusableError, is_packed, pack, unpack
from codistill.storage.background import BackgroundWorker, Notices
from codistill.storage.store import Store
from codistill.storage.urls import Location


class WeightMessage(NamedTuple):
    weights: np.ndarray
    weight_format: WeightFormat
    checksum: int


class Expected(NamedTuple):
    """What a team's file must be like."""

    model: str
    """Its `model_digest`."""
    sizes: Mapping[WeightFormat, int]


class _About(NamedTuple):
    team: int
    step: int
    model: str
    weight_format: WeightFormat


def model_digest(weights: Mapping[str, Tensor], tag: str) -> str:
    """A digest of the weights' names and shapes, and of a tag for what those cannot tell."""
    layout = [(name, list(t.shape), str(t.dtype)) for name, t in weights.items()]
    return hashlib.sha256(repr((layout, tag)).encode()).hexdigest()


class WeightStore:
    """Held by the leader of a team."""

    def __init__(self, folder: Location, team: int, expected: Mapping[int, Expected]) -> None:
        self.bucket, self.team, self.expected = Store(folder), team, expected
        self._writer, self._reader = BackgroundWorker("publish"), BackgroundWorker("fetch")
        self._seen: dict[int, str] = {}
        self._arrived: dict[int, WeightMessage] = {}
        self._notices, self._owns_name = Notices(), False

    def publish(self, weights: np.ndarray, weight_format: WeightFormat, step: int) -> None:
        write = partial(self._write, weights, weight_format, step)
        self._writer.submit(
            partial(self._attempt, write, "cannot publish", weights_name(self.team))
        )

    def withdraw(self) -> None:
        self._writer.submit(
            partial(self._attempt, self._remove, "cannot remove", weights_name(self.team))
        )

    def collect(self) -> dict[int, WeightMessage]:
        """What has been read since the last call. This also starts another look."""
        messages = {team: self._arrived.pop(team) for team in list(self._arrived)}
        self._reader.submit(partial(self._attempt, self._look, "cannot list", ""))
        return messages

    def _attempt(self, action: Callable[[], None], failure: str, name: str) -> None:
        fault = None
        try:
            action()
        except (OSError, UnusableError) as error:
            cause = getattr(error, "strerror", None) or error
            fault = f"{failure} {self.bucket.place(name)}: {cause}; training goes on"
        self._notices.update(name, fault)

    def _write(self, weights: np.ndarray, weight_format: WeightFormat, step: int) -> None:
        about = _About(self.team, step, self.expected[self.team].model, weight_format)
        self._check_name()
        self.bucket.write(weights_name(self.team), pack(about, weights))

    def _remove(self) -> None:
        self._check_name()
        self.bucket.remove(weights_name(self.team))

    def _check_name(self) -> None:
        """A model of the user's may have the name of this team's file."""
        if not self._owns_name:
            with suppress(FileNotFoundError):
                if not is_packed(self.bucket.read(weights_name(self.team), HEADER_ROOM)):
                    raise UnusableError("it is a file that no team wrote")
            self._owns_name = True

    def _look(self) -> None:
        versions = self.bucket.list()
        for team in self.expected.keys() - {self.team}:
            if (version := versions.get(weights_name(team))) and version != self._seen.get(team):
                self._attempt(partial(self._read, team, version), "ignoring", weights_name(team))

    def _read(self, team: int, version: str) -> None:
        expected = self.expected[team]
        with suppress(FileNotFoundError):
            content = self.bucket.read(
                weights_name(team), max(expected.sizes.values()) + HEADER_ROOM
            )
            self._seen[team] = version
            about, weights, checksum = unpack(_About, content)
            if about.team != team:
                raise UnusableError(f"team {about.team} wrote it")
            if about.model != expected.model:
                raise UnusableError(f"it has another model or vocabulary than team {team} should")
            if len(weights) != expected.sizes[about.weight_format]:
                raise UnusableError("it has the wrong size")
            self._arrived[team] = WeightMessage(weights, about.weight_format, checksum)


def weights_name(team: int) -> str:
    return f"team.{team}.safetensors"

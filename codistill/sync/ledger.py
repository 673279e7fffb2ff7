"""What separate jobs keep in their bucket to average through it, and how each file is named.

The shared weights are never sent in a round. Every team works them out, from the starting weights
and the updates that the rounds' records list.
"""

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from codistill.comm.compression import Compressor
from codistill.comm.messages import HEADER_ROOM, UnusableError, from_json, pack, to_json, unpack
from codistill.storage.store import Store

Fault = Literal["", "late", "damaged", "non-finite", "outsized", "noise", "clipped"]
_MOST_RECORD_BYTES = 1 << 20
_EXPECTED = re.compile(r"team\.(\d{1,4})\.expected")
_UPDATE = re.compile(r"team\.(\d{1,4})\.([0-9a-f]{8})\.safetensors")


class Member(NamedTuple):
    team: int
    checksum: int = 0
    """Of its update, whose file is named by it."""
    steps: int = 0
    tokens: int = 0
    share: float = 0.0
    """The factor on its update. It is zero for one that was left out."""
    fault: Fault = ""


class Record(NamedTuple):
    """How a round closed. Only the first to be written counts, and it never changes."""

    run: str
    """A random name, which tells this run from another in the same place."""
    parent: str
    """The run from which the first team's weights came, if it moved here from another place."""
    model: str
    start: str
    """A digest of the starting weights."""
    round: int
    step: int
    """How far the schedule has come, which is the step of the fastest team."""
    members: list[Member]
    lr: float = 0.0
    momentum: float = 0.0
    typical_norm: float = 0.0

    @property
    def senders(self) -> set[int]:
        return {member.team for member in self.members if member.fault != "late"}


class Work(NamedTuple):
    """What went into a team's update."""

    step: int
    steps: int
    tokens: int


class _AboutUpdate(NamedTuple):
    run: str
    round: int
    team: int
    work: Work
    bits: Literal[1, 2, 4, 32]
    density: float


class Update(NamedTuple):
    """A team's weights less the shared ones. It stays compressed until it is needed."""

    about: _AboutUpdate
    payload: np.ndarray
    checksum: int

    @classmethod
    def encode(
        cls, change: Tensor, after: Record, team: int, work: Work, compressor: Compressor | None
    ) -> Self:
        payload = (compressor.encode(change) if compressor else change.view(torch.uint8)).numpy()
        how = (compressor.bits, compressor.density) if compressor else (32, 1.0)
        about = _AboutUpdate(after.run, after.round + 1, team, work, *how)  # type: ignore[arg-type]
        return cls(about, payload, zlib.crc32(payload.data))

    def decode(self, count: int) -> Tensor:
        payload, (*_, bits, density) = torch.from_numpy(self.payload), self.about
        if bits == 32 and len(payload) == 4 * count:
            return payload.clone().view(torch.float32)
        if bits != 32 and 0 < density <= 1:
            compressor = Compressor(bits, density)
            with suppress(RuntimeError):  # A position may lie outside its chunk.
                if len(payload) == compressor.size(count):
                    return compressor.decode(payload, count)
        raise UnusableError("it is not an update of this model")


class Shared(NamedTuple):
    """The weights after a round, and the outer momentum. Neither is ever changed in place."""

    record: Record
    weights: Tensor
    velocity: Tensor

    def checksum(self) -> int:
        return zlib.crc32(self.weights.numpy().data)

    def after(self, record: Record, changes: Iterable[tuple[Tensor, float]]) -> "Shared":
        """Every operation rounds once, so all processors get the same bits. A fused one may not."""
        mean = torch.zeros_like(self.weights)
        for change, share in changes:
            mean += change * share
        if not any(member.share for member in record.members):
            return self._replace(record=record)
        velocity = self.velocity * record.momentum + mean
        move = (velocity * record.momentum + mean) * record.lr
        return Shared(record, self.weights + move, velocity)


class _AboutCheckpoint(NamedTuple):
    run: str
    round: int


class Ledger:
    """The files of a model with `count` parameters. None that is read may be larger than it."""

    def __init__(self, bucket: Store, count: int) -> None:
        self.bucket, self.count, self.bytes_sent = bucket, count, 0

    def record(self, number: int) -> Record | None:
        name = _record_name(number)
        try:
            record = from_json(Record, self.bucket.read(name, _MOST_RECORD_BYTES))
            if record.round != number:
                raise UnusableError(f"it is the record of round {record.round}")
        except FileNotFoundError:
            return None
        except UnusableError as error:
            raise UnusableError(f"{self.bucket.place(name)} cannot be used: {error}") from None
        return record

    def close(self, record: Record) -> bool:
        """Whether this became the round's record."""
        return self.bucket.create(_record_name(record.round), to_json(record))

    def withdraw(self, first: Record) -> None:
        """Remove the two files with which we began a run that cannot go on."""
        if self.record(0) == first:
            self.bucket.remove(_record_name(0))
        self.remove_checkpoint(first.run, 0)

    def announce(self, number: int, team: int) -> None:
        """Ask the others to wait for a team that sent nothing in the round before."""
        self.bucket.write(f"updates/{number:08}/team.{team}.expected", b"")

    def attendance(self, number: int) -> tuple[set[int], dict[int, int]]:
        """The teams that announced themselves, and the checksum of each update that arrived."""
        expected, arrived = set(), {}
        for name in sorted(self.bucket.list(f"updates/{number:08}")):
            if found := _EXPECTED.fullmatch(name):
                expected.add(int(found[1]))
            elif found := _UPDATE.fullmatch(name):
                arrived[int(found[1])] = int(found[2], 16)
        return expected, arrived

    def write_update(self, update: Update) -> None:
        name = _update_name(update.about.round, update.about.team, update.checksum)
        self._write(name, pack(update.about, update.payload))

    def update(self, after: Record, team: int, checksum: int) -> Update:
        name = _update_name(after.round + 1, team, checksum)
        content = self.bucket.read(name, 4 * self.count + HEADER_ROOM)
        update = Update(*unpack(_AboutUpdate, content))
        if (*update.about[:3], update.checksum) != (after.run, after.round + 1, team, checksum):
            raise UnusableError("it belongs to another run, round or team")
        return update

    def write_checkpoint(self, shared: Shared) -> None:
        about = _AboutCheckpoint(shared.record.run, shared.record.round)
        values = torch.cat((shared.weights, shared.velocity)) if about.round else shared.weights
        self._write(_checkpoint_name(*about), pack(about, values.view(torch.uint8).numpy()))

    def checkpoints(self, run: str) -> list[int]:
        """The rounds that have one, newest first."""
        names = self.bucket.list("weights")
        found = (re.fullmatch(rf"(\d+)\.{re.escape(run)}\.safetensors", name) for name in names)
        return sorted((int(each[1]) for each in found if each), reverse=True)

    def checkpoint(self, run: str, number: int) -> Shared:
        size = (8 if number else 4) * self.count
        content = self.bucket.read(_checkpoint_name(run, number), size + HEADER_ROOM)
        about, payload, _ = unpack(_AboutCheckpoint, content)
        if about != (run, number) or len(payload) != size or not (record := self.record(number)):
            raise UnusableError("it belongs to another run or round")
        values = torch.from_numpy(payload).clone().view(torch.float32)
        velocity = values[self.count :] if number else torch.zeros_like(values)
        return Shared(record, values[: self.count], velocity)

    def remove_checkpoint(self, run: str, number: int) -> None:
        self.bucket.remove(_checkpoint_name(run, number))

    def remove_old(self, run: str) -> None:
        """Two checkpoints stay, with the updates since, so that a team on its way in can finish."""
        numbers = self.checkpoints(run)
        for number in numbers[2:]:
            self.remove_checkpoint(run, number)
        for name in self.bucket.list("updates"):
            if name.isdecimal() and int(name) <= min(numbers[:2], default=0):
                folder = self.bucket / f"updates/{name}"
                ours = [n for n in folder.list() if _EXPECTED.fullmatch(n) or _UPDATE.fullmatch(n)]
                folder.remove(*ours)
                if ours:
                    folder.remove_if_empty()

    def _write(self, name: str, content: bytes) -> None:
        self.bucket.write(name, content)
        self.bytes_sent += len(content)


def _record_name(number: int) -> str:
    return f"rounds/{number:08}.json"


def _update_name(number: int, team: int, checksum: int) -> str:
    """A team that restarts within a round does not overwrite what others may have counted."""
    return f"updates/{number:08}/team.{team}.{checksum:08x}.safetensors"


def _checkpoint_name(run: str, number: int) -> str:
    return f"weights/{number:08}.{run}.safetensors"

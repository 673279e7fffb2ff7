"""Targets from the logits that the other teams computed on the same batch."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.codistillation.config import DistillConfig
from codistill.codistillation.exchange import Exchange, Heads, Predictions
from codistill.comm.link import Link
from codistill.comm.payloads import DensePayload, build_payload
from codistill.distributed.teams import Teams
from codistill.errors import InputError
from codistill.losses import LazyLogits, Logits, Sparse
from codistill.losses.logits import row_chunks
from codistill.ops.replay import uncaptured

_CHUNKS_AHEAD = 2
# Even logits that would fit in one chunk are cut, so that there is work to hide their trip.
_PIPELINE_CHUNKS, _PIPELINE_ROWS = 4, 64


class LogitExchange(Exchange):
    """Exchanges logits with the rank at the same position in other teams."""

    def __init__(self, teams: Teams, config: DistillConfig) -> None:
        self.teams, self.config = teams, config
        self.link = Link(teams, config.peers_of)

    @property
    def bytes_sent(self) -> int:
        return self.link.bytes_sent

    def predictions(self, step: int, own: Heads, inputs: Any) -> list[Predictions]:
        check = self._start_check(own, inputs)
        exchanges = {
            name: _HeadExchange(head, self.config, self.link, check) for name, head in own.items()
        }
        peers = range(len(self.link.peers))
        if any(isinstance(head, LazyLogits) for head in own.values()):
            return [{name: _Arriving(exchanges[name], peer) for name in own} for peer in peers]
        arrived = {name: exchange.whole() for name, exchange in exchanges.items()}
        return [{name: arrived[name][peer] for name in own} for peer in peers]

    def _start_check(self, own: Heads, inputs: Any) -> Callable[[], None]:
        """Checksums go first, since logits of different shapes would hang the exchange."""
        shapes = repr([(head.shape, head.dtype) for head in own.values()]).encode()
        everyones = [torch.tensor([0]) for _ in range(self.teams.num_teams)]
        pending: list[Any] = []

        def start() -> None:
            checksum = zlib.crc32(b"".join((shapes, *_contents(inputs))))
            ours, group = torch.tensor([checksum]), self.teams.peer_group
            pending.append(dist.all_gather(everyones, ours, group=group, async_op=True))
            self.link.bytes_sent += ours.nbytes * (self.teams.num_teams - 1)

        def check() -> None:
            if pending and pending.pop().wait() and len(set(map(int, everyones))) > 1:
                raise InputError(
                    "logit mode needs the same batch, at the same precision, in every team, but "
                    f"team {self.teams.team}'s differs from a peer's; give every team the same "
                    "data, in the same order, once burn-in has ended"
                )

        uncaptured(start)
        return check


class _HeadExchange:
    """One head's chunks. Later ones are computed and sent while the loss works on the first."""

    def __init__(
        self, logits: Logits, config: DistillConfig, link: Link, check: Callable[[], None]
    ) -> None:
        self.shape, self.link, self.check = logits.shape, link, check
        if isinstance(logits, LazyLogits):
            logits.fewest_chunks = min(_PIPELINE_CHUNKS, logits.shape[0] // _PIPELINE_ROWS)
            self.read: Callable[[slice], Tensor] = logits.peek
        else:
            logits = logits.detach().flatten(0, -2)
            self.read = logits.__getitem__
        self.payload = build_payload(
            logits, config.payload, config.payload_size, config.temperature
        )
        self.unsent = deque(row_chunks(logits))
        self.travelling: deque[_Message] = deque()
        self.rows: slice | None = None
        self._send()

    def chunk(self, rows: slice) -> list[Tensor | Sparse]:
        """Each peer's version of the next of `row_chunks`, or of the last one again."""
        if rows != self.rows:
            messages = self._receive()
            self.rows, self.arrived = rows, [self.payload.unpack(m, rows) for m in messages]
        return self.arrived

    def whole(self) -> list[Tensor | Sparse]:
        chunks = [self._receive() for _ in range(len(self.travelling) + len(self.unsent))]
        rows = slice(0, self.shape[:-1].numel())
        peers = [self.payload.unpack(torch.cat(each), rows) for each in zip(*chunks, strict=True)]
        return [peer.view(self.shape) if isinstance(peer, Tensor) else peer for peer in peers]

    def _receive(self) -> list[Tensor]:
        message = self.travelling.popleft()
        self._send()
        uncaptured(message.wait)
        return message.incoming

    def _send(self) -> None:
        while self.unsent and len(self.travelling) < _CHUNKS_AHEAD:
            rows = self.unsent.popleft()
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                message = self.payload.pack(self.read(rows), rows)
            self.travelling.append(_Message(message, self.link, self.check))
            uncaptured(self.travelling[-1].start)


class _Message:
    """A chunk's trip. What arrives is always in the same memory, so the trip can be replayed."""

    def __init__(self, outgoing: Tensor, link: Link, check: Callable[[], None]) -> None:
        self.outgoing, self.link, self.check = outgoing, link, check
        self.incoming = [outgoing.new_empty(outgoing.shape) for _ in link.peers]

    def start(self) -> None:
        self.check()
        self._transfer = self.link.start(self.outgoing, into=self.incoming)

    def wait(self) -> None:
        for place, arrived in zip(self.incoming, self._transfer.wait(), strict=True):
            place.copy_(arrived)  # This does nothing if it arrived there.


@dataclass(frozen=True)
class _Arriving:
    exchange: _HeadExchange
    peer: int

    @property
    def shape(self) -> torch.Size | None:
        """That of the logits, if they arrive whole."""
        return self.exchange.shape if type(self.exchange.payload) is DensePayload else None

    def __getitem__(self, rows: slice) -> Tensor | Sparse:
        return self.exchange.chunk(rows)[self.peer]


def _contents(inputs: Any) -> Iterator[bytes]:
    """Bytes that identify a batch. Inputs with a `checksum` spare the wait for the device."""
    if hasattr(inputs, "checksum"):
        yield str(int(inputs.checksum)).encode()
    elif isinstance(inputs, Tensor):
        # Of a large tensor, a few thousand values. An odd stride visits every column.
        values = inputs.detach().reshape(-1)
        yield values[:: len(values) // 8192 | 1].cpu().double().numpy().tobytes()
    elif isinstance(inputs, Mapping | tuple | list):
        for value in inputs.values() if isinstance(inputs, Mapping) else inputs:
            yield from _contents(value)

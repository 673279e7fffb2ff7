"""Targets from the logits that the other teams computed on the same batch."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.errors import InputError
from codistill.exchange.source import Heads
from codistill.losses import dense
from codistill.teams import Teams


class LogitExchange:
    """Trades logits with the rank at the same position in every other team."""

    def __init__(self, teams: Teams) -> None:
        self.teams = teams
        self.bytes_sent = 0

    def predictions(self, own: Heads, inputs: Any) -> list[Heads]:
        sent = {name: dense(logits) for name, logits in own.items()}
        self._check_same_batch(sent, inputs)
        received = {name: self._trade(logits) for name, logits in sent.items()}
        return [
            {name: parts[peer] for name, parts in received.items()}
            for peer in range(self.teams.num_teams - 1)
        ]

    def advance(self, steps_since_burnin: int) -> None:
        pass  # Logits are used in the step that made them, so there is nothing to keep.

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        pass

    def _trade(self, tensor: Tensor) -> list[Tensor]:
        """Send `tensor` to the other teams, and return theirs."""
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.teams.num_teams)]
        if tensor.numel():
            dist.all_gather(parts, tensor.contiguous(), group=self.teams.peer_group)
        del parts[self.teams.team]
        self.bytes_sent += tensor.nbytes * len(parts)
        return parts

    def _check_same_batch(self, sent: dict[str, Tensor], inputs: Any) -> None:
        """Compare checksums first: logits of different shapes would hang the exchange."""
        checksum = zlib.crc32(repr([(t.shape, t.dtype) for t in sent.values()]).encode())
        for part in _contents(inputs):
            checksum = zlib.crc32(part, checksum)
        if any(int(theirs) != checksum for theirs in self._trade(torch.tensor([checksum]))):
            raise InputError(
                "logit mode needs the same batch, at the same precision, in every team, but "
                f"team {self.teams.team}'s differs from a peer's; give every team the same "
                "data, in the same order, once burn-in has ended"
            )


def _contents(inputs: Any) -> Iterator[bytes]:
    """Bytes that identify a batch. Inputs with a `checksum` spare the wait for the device."""
    if hasattr(inputs, "checksum"):
        yield str(inputs.checksum).encode()
    elif isinstance(inputs, Tensor):
        # Of a large tensor, a few thousand values. An odd stride visits every column.
        values = inputs.detach().reshape(-1)
        yield values[:: len(values) // 8192 | 1].cpu().double().numpy().tobytes()
    elif isinstance(inputs, Mapping | tuple | list):
        for value in inputs.values() if isinstance(inputs, Mapping) else inputs:
            yield from _contents(value)

"""Two ways for the teams' leaders to find the mean of their compressed updates."""

from collections.abc import Mapping

import torch
from torch import Tensor

from codistill.comm.compression import CHUNK, Compressor
from codistill.comm.link import Link, Transfer
from codistill.ops.transfer import send, to_host


class AllGather:
    """Each team sends its whole update to every other, so its bytes grow with their number."""

    def __init__(self, link: Link) -> None:
        self._link, self._team = link, link.group.rank()
        self._transfer: Transfer | None = None

    def start(self, payload: Tensor) -> None:
        """From the host, Gloo's own thread carries it, and the device's queues stay free."""
        self._transfer = self._link.start(payload)

    def halfway(self) -> None:
        """Every leader calls this at the same point between `start` and `finish`."""

    def finish(self) -> Tensor:
        """The payloads of all the teams, in their order."""
        return torch.stack(self._arrived())

    def state_dict(self) -> dict[str, Tensor]:
        return {"payload": self._transfer.outgoing} if self._transfer else {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """What was under way is sent again."""
        if self._transfer:
            self._arrived()
        if "payload" in state:
            self.start(to_host(state["payload"]))

    def _arrived(self) -> list[Tensor]:
        assert self._transfer is not None
        transfer, self._transfer = self._transfer, None
        each = transfer.wait()
        each.insert(self._team, transfer.outgoing)
        return each


class ReduceScatter(AllGather):
    """Each team averages a slice of the updates, and then sends that slice to all the others.

    A team sends less than two updates' bytes, however many teams there are. The mean is compressed
    again, and what that leaves out is added to the team's next mean.
    """

    def __init__(self, link: Link, compressor: Compressor, device: torch.device) -> None:
        super().__init__(link)
        self._compressor, self._device = compressor, device
        self._chunks: Tensor | None = None
        """Our update while it is under way, with a row for each chunk."""
        self._residual: Tensor | None = None
        self._averaged = False

    def start(self, payload: Tensor) -> None:
        self._chunks = payload.view(-1, self._compressor.size(CHUNK))
        self._transfer, self._averaged = self._link.scatter(self._chunks), False

    def halfway(self) -> None:
        if self._averaged:
            return
        each = self._arrived()
        own = each[self._team] = self._slices()[self._team]
        if count := len(own) * CHUNK:  # A small fragment has no chunk for the last teams.
            mean = self._compressor.mean(send(torch.stack(each), self._device), count)
            wanted = mean if self._residual is None else mean + self._residual
            payload = self._compressor.encode(wanted)
            self._residual = wanted - self._compressor.decode(payload, count)
            own = to_host(payload).view_as(own)
        self._share(own)

    def finish(self) -> Tensor:
        """Our own payload, and that of the mean."""
        assert self._chunks is not None
        own, self._chunks = self._chunks, None
        return torch.stack((own, torch.cat(self._arrived()))).flatten(1)

    def state_dict(self) -> dict[str, Tensor]:
        state = {} if self._residual is None else {"residual": self._residual}
        if self._transfer and self._chunks is not None:
            state["payload"] = self._chunks.flatten()
            if self._averaged:
                state["mean"] = self._transfer.outgoing
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if self._transfer:
            self._arrived()
        self._residual = send(state["residual"], self._device) if "residual" in state else None
        if "mean" in state:
            self._chunks = to_host(state["payload"]).view(-1, self._compressor.size(CHUNK))
            self._share(to_host(state["mean"]))
        elif "payload" in state:
            self.start(to_host(state["payload"]))

    def _slices(self) -> tuple[Tensor, ...]:
        assert self._chunks is not None
        return self._chunks.tensor_split(self._link.group.size())

    def _share(self, mean: Tensor) -> None:
        lengths = [len(self._slices()[team]) for team in self._link.peers]
        self._transfer, self._averaged = self._link.start(mean, lengths), True

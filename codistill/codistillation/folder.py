"""Targets from teams that are jobs of their own, and meet only in a folder.

This is the one exchange whose results depend on timing.
"""

import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codistill.codistillation.config import DistillConfig
from codistill.codistillation.exchange import Exchange, Heads
from codistill.codistillation.peers import Peers
from codistill.comm import codec
from codistill.comm.formats import WeightFormat
from codistill.comm.store import Expected, WeightStore, model_digest
from codistill.errors import InputError, logger
from codistill.storage.clients import open_url
from codistill.storage.urls import location

_FORMATS: tuple[WeightFormat, ...] = typing.get_args(WeightFormat)
_LOOKS_PER_SWAP = 10


@dataclass(frozen=True)
class SharedFolder:
    """Where teams that run as separate jobs leave their weights for each other.

    Args:
        path: A folder or an fsspec URL that the first rank of every job can reach.
        team: This job's number, from 0.
        num_teams: How many jobs there are.
        max_staleness: Stop learning from a peer after so many of our steps without new weights
            from it. The default is ten swaps' worth.
        tag: Files with another tag are ignored. Use it for what shapes cannot tell apart, such
            as the vocabulary.
        task_loss: From `(logits by head, inputs)` to the loss on the labels. With it, peers are
            compared with this model at each swap, and whenever new weights come.
        max_peer_gap: A peer is left out while its loss exceeds ours by this share.
    """

    path: str | os.PathLike[str]
    team: int
    num_teams: int
    _: KW_ONLY
    max_staleness: int | None = None
    tag: str = ""
    task_loss: Callable[[Heads, Any], Tensor] | None = None
    max_peer_gap: float = DistillConfig.max_peer_gap

    def __post_init__(self) -> None:
        open_url(location(str(self.path)))
        if self.num_teams < 2 or not 0 <= self.team < self.num_teams:
            raise InputError(
                f"need num_teams >= 2 and 0 <= team < num_teams, not team {self.team} "
                f"of {self.num_teams}"
            )
        if self.max_staleness is not None and self.max_staleness < 1:
            raise InputError(f"max_staleness must be at least 1, not {self.max_staleness}")


class FolderSwap(Exchange):
    """The leader's store finds new weights, and all its team install them at one step."""

    def __init__(
        self,
        model: nn.Module,
        published: nn.Module,
        peers: Peers,
        config: DistillConfig,
        folder: SharedFolder,
    ) -> None:
        self.published, self.peers, self.config, self.folder = published, peers, config, folder
        self.max_staleness = config.staleness_limit
        self.installed: dict[int, tuple[int, int]] = {}
        """For each peer heard from, our step when its weights came, and their checksum."""
        self._worse: set[int] = set()
        """The peers that predicted much worse than we did, when they were last compared."""
        self._reported: set[int] = set()
        self._bytes_sent, self._begun, self._comparison_due = 0, False, True
        self.store = None
        if peers.teams.team_rank == 0:
            models = {folder.team: model} | peers.models
            expected = {team: _expected(each, folder.tag) for team, each in models.items()}
            self.store = WeightStore(location(str(folder.path)), folder.team, expected)

    @property
    def bytes_sent(self) -> int:
        return self._bytes_sent

    @torch.no_grad()
    def settle(self, step: int, own: Callable[[], Heads], inputs: Any) -> str:
        if self._compares(step):
            self.predictions(step, own(), inputs)
        return str(self._in_use(step))

    def _compares(self, step: int) -> bool:
        return bool(self._comparison_due and self.folder.task_loss and self._fresh(step))

    def predictions(self, step: int, own: Heads, inputs: Any) -> list[Heads]:
        if not self._compares(step):
            return self.peers.predict(inputs, self._in_use(step))
        assert self.folder.task_loss
        fresh = self._fresh(step)
        predictions = dict(zip(fresh, self.peers.predict(inputs, fresh), strict=True))
        with torch.no_grad():
            losses = [self.folder.task_loss(each, inputs) for each in (own, *predictions.values())]
        self._compare(fresh, torch.stack(losses))
        return [predictions[team] for team in self._in_use(step)]

    def work_ahead(self, step: int, inputs: Any) -> None:
        self.peers.work_ahead(inputs, self._in_use(step))

    def advance(self, step: int) -> None:
        first, self._begun = not self._begun, True
        if step < self.config.burnin_steps:
            if first and self.store:  # An earlier run may have left weights in our name.
                self.store.withdraw()
            return
        if first or self.config.swap_due(step):
            self._publish(step)
            self._comparison_due = True
        if step % max(1, self.config.every // _LOOKS_PER_SWAP) == 0:
            self._pick_up(step)

    def report(self, step: int) -> dict[str, float]:
        ages = [step - since for since, _ in self.installed.values()]
        return {"peers_in_use": len(self._in_use(step))} | ({"peer_age": max(ages)} if ages else {})

    def _fresh(self, step: int) -> list[int]:
        ages = {team: step - since for team, (since, _) in self.installed.items()}
        return sorted(team for team, age in ages.items() if age <= self.max_staleness)

    def _in_use(self, step: int) -> list[int]:
        return [team for team in self._fresh(step) if team not in self._worse]

    def _compare(self, peers: list[int], losses: Tensor) -> None:
        """`losses` are ours and then the peers', on this rank's batch."""
        teams = self.peers.teams
        if teams.team_size > 1:
            dist.all_reduce(losses, group=teams.team_group)
        ours, *theirs = losses.tolist()
        limit = ours + self.folder.max_peer_gap * abs(ours)
        self._worse = {team for team, loss in zip(peers, theirs, strict=True) if not loss <= limit}
        self._comparison_due = False
        for team in sorted(self._worse - self._reported) if self.store else ():
            logger.warning(
                f"warning: team {team} predicts over {self.folder.max_peer_gap:.0%} worse than "
                "this team, so it is left out whenever it does"
            )
        self._reported |= self._worse

    def _publish(self, step: int) -> None:
        format = self.config.wire_format
        payload = codec.encode(self.published, format, torch.device("cpu") if self.store else None)
        if self.store and payload is not None:
            self.store.publish(payload.numpy(), format, step)
            self._bytes_sent += payload.nbytes

    def _pick_up(self, step: int) -> None:
        messages = self.store.collect() if self.store else {}
        news = torch.full((len(self.peers.models), 2), -1)  # Each peer's format and checksum.
        for row, team in zip(news, self.peers.models, strict=True):
            if message := messages.get(team):
                row[0], row[1] = _FORMATS.index(message.weight_format), message.checksum
        if self.peers.teams.team_size > 1:
            dist.broadcast(news, group=self.peers.teams.team_group, group_src=0)
        for (format, checksum), team in zip(news.tolist(), self.peers.models, strict=True):
            # After a resume, a dead peer's last file is found again. That makes it no younger.
            if format >= 0 and checksum != self.installed.get(team, (0, -1))[1]:
                payload = torch.from_numpy(messages[team].weights) if self.store else None
                self.peers.install(team, payload, _FORMATS[format])
                self.installed[team], self._comparison_due = (step, checksum), True

    def state_dict(self) -> dict[str, Tensor]:
        installed = {f"installed.{team}": torch.tensor(v) for team, v in self.installed.items()}
        return self.peers.state_dict(sorted(self.installed)) | installed

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.installed = {
            team: (int(saved[0]), int(saved[1]))
            for team in self.peers.load_state_dict(state)
            if (saved := state.get(f"installed.{team}")) is not None
        }


def _expected(model: nn.Module, tag: str) -> Expected:
    sizes = {format: codec.encoded_size(model, format) for format in _FORMATS}
    return Expected(model_digest(codec.weights_of(model), tag), sizes)

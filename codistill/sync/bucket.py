"""DiLoCo between separate jobs, which meet only in a bucket and never wait for each other."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codistill.comm.compression import Compressor
from codistill.comm.messages import UnusableError, from_json, to_json
from codistill.comm.store import model_digest
from codistill.distributed.dtensor import fill, local, part_for, whole
from codistill.distributed.teams import Teams
from codistill.errors import InputError, logger
from codistill.ops.transfer import send
from codistill.storage.store import Store
from codistill.sync.base import Averaging, ParameterSync, Sending
from codistill.sync.config import DiLoCoConfig
from codistill.sync.ledger import Ledger, Record, Shared, Work
from codistill.sync.rounds import Rounds, Turn

_LOOKS_IN_A_ROUND = 10
_SAVED_RECORD_BYTES = 512  # A tensor has one shape in all snapshots.


class BucketDiLoCo(ParameterSync):
    """The training thread's side: it hands weights to the leader's `Rounds`, and applies theirs.

    The leader decides, and tells its team, so that all of a team's ranks act at the same step.
    """

    def __init__(
        self,
        model: nn.Module,
        teams: Teams,
        config: DiLoCoConfig,
        bucket: Store,
        team: int,
        tag: str,
    ) -> None:
        self._teams, self._config, self._bucket = teams, config, bucket
        self._weights = {n: w for n, w in model.named_parameters() if w.requires_grad}
        self._sizes = [weight.numel() for weight in self._weights.values()]
        self._on_gpu = next(model.parameters()).is_cuda
        self._interval = 1 if teams.team_size == 1 else max(1, config.every // _LOOKS_IN_A_ROUND)
        self._step = self._last_step = self._since_offer = 0
        self._uncounted = 0
        """Our steps that no round has counted yet."""
        self._offered, self._tokens_per_step = False, 1.0
        # Only the leader has these.
        self._rounds: Rounds | None = None
        self._shared: Shared | None = None
        self._turn: Turn | None = None
        self._checksum = 0
        if teams.team_rank == 0:
            ledger = Ledger(bucket, sum(self._sizes))
            self._rounds = Rounds(ledger, team, model_digest(self._weights, tag), config)

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        return self._rounds.ledger.bytes_sent if self._rounds else 0

    @torch.no_grad()
    def begin(self, step: int, last_step: int, tokens_per_step: float) -> None:
        """Take the current weights, unless ours are from the latest round."""
        self._step, self._last_step, self._tokens_per_step = step, last_step, tokens_per_step
        saved, weights = self._shared, self._gather()
        if self._rounds and weights is not None:
            self._shared = self._join(self._rounds, weights, saved)
            self._checksum = self._shared.checksum()
        if self._agree(self._shared is not saved):
            self._adopt()
        self._next_round()

    @torch.no_grad()
    def step(self) -> None:
        self._step += 1
        self._uncounted += 1
        self._since_offer += 1
        turn, every = self._turn, self._config.every
        if self._step >= self._last_step:
            self._finish()
        elif self._since_offer % self._interval and self._since_offer != every:
            return
        elif self._agree(turn and turn.outcome.done()):
            self._take()
        elif not self._offered and (
            self._since_offer >= every or self._agree(turn and turn.opened)
        ):
            self._offer()

    def close(self) -> None:
        if self._rounds:
            self._rounds.leave()

    def report(self) -> dict[str, float]:
        if self._shared is None:
            return {}
        record = self._shared.record
        teams = sum(bool(member.share) for member in record.members)
        return {"round": record.round, "teams_in_round": teams, "shared_crc32": self._checksum}

    def state_dict(self) -> dict[str, Tensor]:
        """A round that is under way is not saved. Our part in it is still in our weights."""
        if self._shared is None:
            return {}
        record, weights, velocity = self._shared
        padded = to_json(record._replace(members=[])).ljust(_SAVED_RECORD_BYTES)
        text = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        uncounted = torch.tensor(self._uncounted)
        return {"record": text, "weights": weights, "velocity": velocity, "uncounted": uncounted}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._uncounted = int(state["uncounted"])
        if self._rounds:
            record = from_json(Record, state["record"].numpy().tobytes())
            self._shared = Shared(record, state["weights"].clone(), state["velocity"].clone())

    def _join(self, rounds: Rounds, weights: Tensor, saved: Shared | None) -> Shared:
        try:
            shared = rounds.join(weights, self._step, saved)
        except (OSError, UnusableError) as error:
            cause = getattr(error, "strerror", None) or error
            fault = (
                f"cannot get the shared weights from --exchange_dir {self._bucket.root}: {cause}"
            )
            if saved is None:
                raise InputError(fault) from None
            logger.warning(f"warning: {fault}; training goes on from the snapshot")
            return saved
        if shared.record.round and shared is not saved:
            print(f"joined after round {shared.record.round}, at step {shared.record.step}")
        return shared

    def _offer(self) -> None:
        weights = self._gather()
        if self._rounds and self._turn and weights is not None:
            tokens = round(self._uncounted * self._tokens_per_step)
            self._rounds.offer(self._turn, weights, Work(self._step, self._uncounted, tokens))
        self._offered, self._since_offer = True, 0

    def _take(self) -> None:
        move = None
        if self._turn:
            self._shared, move, counted = self._turn.outcome.result()
            self._checksum = self._turn.checksum
            self._uncounted -= counted
        if self._agree(move is None):
            self._adopt()
        else:
            for weight, values in self._scatter(move):
                local(weight).add_(part_for(weight, values))
        self._next_round()

    def _adopt(self) -> None:
        for weight, values in self._scatter(self._shared and self._shared.weights):
            fill(weight, values)
        self._uncounted = 0

    def _next_round(self) -> None:
        self.shared_step = self._agree(self._shared and self._shared.record.step)
        self._step = max(self._step, min(self.shared_step, self._last_step - 1))
        self._offered, self._turn = False, None
        if self._rounds and self._shared and self.shared_step < self._last_step:
            self._turn = self._rounds.start(self._shared)

    def _finish(self) -> None:
        """This is the only wait. It lets every team end with the same weights."""
        deadline = self._config.deadline
        give_up = time.monotonic() + deadline
        for _ in range(2):  # The round that is under way may lack our last steps.
            if self.shared_step >= self._last_step:
                break
            if not self._offered:
                self._offer()
            if turn := self._turn:
                turn.close_by = give_up - deadline / 2
                wait([turn.outcome], give_up - time.monotonic())
            if not self._agree(turn and turn.outcome.done()):
                if turn:
                    logger.warning("warning: the last round did not close, so we keep our weights")
                return
            self._take()
        self._adopt()

    def _agree(self, value: Any) -> int:
        """The leader's number or truth value, on every rank. The others may pass None."""
        agreed = torch.tensor(int(value or 0))
        if self._teams.team_size > 1:
            dist.broadcast(agreed, group=self._teams.team_group, group_src=0)
        return int(agreed)

    def _gather(self) -> Tensor | None:
        """Our weights on the leader's host. A device holds only one whole parameter at a time."""
        flat = torch.empty(sum(self._sizes), pin_memory=self._on_gpu) if self._rounds else None
        parts = flat.split(self._sizes) if flat is not None else ()
        for number, weight in enumerate(self._weights.values()):
            values = whole(weight)
            if parts:
                parts[number].copy_(values.flatten(), non_blocking=True)
        if parts and self._on_gpu:
            torch.accelerator.current_stream().synchronize()
        return flat

    def _scatter(self, flat: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter with its part of the leader's `flat`."""
        parts = flat.split(self._sizes) if flat is not None else ()
        for number, weight in enumerate(self._weights.values()):
            if parts:
                values = send(parts[number].view(weight.shape), weight.device)
            else:
                values = torch.empty(weight.shape, device=weight.device)
            if self._teams.team_size > 1:
                dist.broadcast(values, group=self._teams.team_group, group_src=0)
            yield weight, values


class BucketAveraging(Averaging):
    prefix = "rounds"

    def build(
        self, model: nn.Module, teams: Teams, resumed: Mapping[str, Any], tag: str
    ) -> ParameterSync:
        assert self.folder is not None
        return BucketDiLoCo(model, teams, self.config, Store(self.folder), self.team, tag)

    def describe(self) -> str:
        return f"{self.config.describe(teams=None)}, as team {self.team} in {self.folder}"

    def traffic(self, parameters: int) -> Iterator[Sending]:
        outer, size = self.config, 4 * parameters
        if outer.bits:
            size = Compressor(outer.bits, outer.density).size(parameters)  # type: ignore[arg-type]
        yield Sending(outer.every, outer.every, size, outer.every)
        # Teams take turns with the shared weights and their momentum.
        between = outer.every * outer.checkpoint_rounds
        turn = between * self.num_teams
        yield Sending(turn, turn, 8 * parameters, between)

    def working_bytes(self, parameters: int, largest: int) -> float:
        return (5 if self.config.bits else 3) * 4 * parameters

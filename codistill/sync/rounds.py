"""One team's part in the rounds of averaging between separate jobs. There is no server.

The first team to send its update opens a round, and the others then send what they have. A team
that has sent closes the round when all who are expected have arrived, or at the deadline. Several
may try, but the store keeps only the first record, and all follow that one.
"""

import math
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from codistill.comm.compression import Compressor
from codistill.comm.messages import UnusableError
from codistill.errors import InputError, logger
from codistill.models.digest import digest
from codistill.storage.background import BackgroundWorker, Notices
from codistill.sync.config import DiLoCoConfig
from codistill.sync.ledger import Ledger, Member, Record, Shared, Update, Work
from codistill.sync.screening import EXPLANATIONS, screen

_LOOKS_IN_A_ROUND = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_DIVERGED = ("non-finite", "outsized", "noise")


class Outcome(NamedTuple):
    shared: Shared
    move: Tensor | None
    """What to add to the team's weights. Without it, the shared weights take their place."""
    steps_counted: int = 0


@dataclass
class Turn:
    """A round, as the training thread and the background thread both see it."""

    shared: Shared
    """As it was before this round."""
    opened: bool = False
    """Whether some team has sent its update."""
    offer: tuple[Tensor, Work] | None = None
    """Our weights, from the training thread."""
    close_by: float = math.inf
    outcome: "Future[Outcome]" = field(default_factory=Future)
    checksum: int = 0
    """Of the shared weights, once the round is over."""


class Rounds:
    """Held by the leader of a team. All tensors are flat, in fp32, and on the host."""

    def __init__(self, ledger: Ledger, team: int, model: str, config: DiLoCoConfig) -> None:
        self.ledger, self.team, self.model, self.config = ledger, team, model, config
        self._compressor = Compressor(config.bits, config.density) if config.bits else None  # type: ignore[arg-type]
        self._player, self._keeper = BackgroundWorker("rounds"), BackgroundWorker("checkpoints")
        self._notices, self._woken, self._leaving = Notices(), threading.Event(), False
        self._pause = _SHORTEST_PAUSE
        self._updates: dict[tuple[int, int], Update | None] = {}
        """Those of the current round, by team and checksum."""
        self._own: Update | None = None

    def join(self, weights: Tensor, step: int, saved: Shared | None) -> Shared:
        """The current weights. The first team to come starts the run from its own."""
        place = self.ledger.bucket.root
        parent = saved.record.run if saved else ""
        own = Record(uuid.uuid4().hex[:12], parent, self.model, digest([weights]), 0, step, [])
        first = self.ledger.record(0) or self._found(own, weights)
        if first.model != self.model:
            raise InputError(
                f"the teams in --exchange_dir {place} train another model or vocabulary; give "
                "every team the same --config_file and tokenizer, or use a new --exchange_dir"
            )
        if saved and parent == first.run and self.ledger.record(saved.record.round):
            return self._follow(saved)
        start = Shared(first, weights, torch.zeros_like(weights))
        if first.start != own.start or any(self.ledger.checkpoints(first.run)):
            start = self._newer_checkpoint(first.run, -1)
        shared = self._follow(start)
        if parent not in (first.run, first.parent) if saved else shared.record.step < step:
            raise InputError(
                f"--exchange_dir {place} holds another run, now at step {shared.record.step}, "
                f"whose weights would replace this job's from step {step}; use a new "
                "--exchange_dir to go on from this job"
            )
        return shared

    def start(self, shared: Shared) -> Turn:
        """Take part in the round after `shared`, in the background."""
        self._player.submit(partial(self._play, turn := Turn(shared)))
        return turn

    def offer(self, turn: Turn, weights: Tensor, work: Work) -> None:
        turn.offer = weights, work
        self._woken.set()

    def leave(self) -> None:
        self._leaving = True
        self._woken.set()
        self._player.finish()

    def _found(self, record: Record, weights: Tensor) -> Record:
        self.ledger.write_checkpoint(Shared(record, weights, weights))
        if self.ledger.close(record) and self.ledger.close(record):  # The second must fail.
            self.ledger.withdraw(record)
            raise InputError(
                f"--exchange_dir {self.ledger.bucket.root} is in a store without conditional "
                "writes, which teams need to agree on a round; use S3, GCS or a shared folder"
            )
        first = self.ledger.record(0)
        assert first is not None
        if first != record:
            self.ledger.remove_checkpoint(record.run, 0)
        return first

    def _play(self, turn: Turn) -> None:
        began, self._updates, self._own = time.monotonic(), {}, None
        while not (turn.outcome.done() or self._leaving):
            try:
                if outcome := self._meet(turn):
                    self._trouble(None)
                    turn.checksum = outcome.shared.checksum()
                    turn.outcome.set_result(outcome)
            except (OSError, UnusableError) as error:
                self._trouble(error)
                self._sleep(self._pause)
            except Exception as error:
                turn.outcome.set_exception(error)
        pause = (time.monotonic() - began) / _LOOKS_IN_A_ROUND
        self._pause = min(max(pause, _SHORTEST_PAUSE), 2 * self._pause, _LONGEST_PAUSE)

    def _meet(self, turn: Turn) -> Outcome | None:
        """After a fault this starts again, so the deadline counts only while the store is up."""
        before, deadline = turn.shared.record, math.inf
        number = before.round + 1
        if self.team not in before.senders:
            self.ledger.announce(number, self.team)
        while not self._leaving:
            # Before the listing, so that what came in time counts however long it takes to fetch.
            overdue = time.monotonic() > min(deadline, turn.close_by)
            announced, arrived = self.ledger.attendance(number)
            if (arrived or turn.offer) and (record := self.ledger.record(number)):
                return self._outcome(turn.shared, record)
            turn.opened = bool(arrived)
            if turn.offer and deadline == math.inf:
                if not self._send(turn.shared, *turn.offer):
                    return Outcome(turn.shared, None)
                deadline = time.monotonic() + self.config.deadline
                continue
            updates = {team: self._fetch(before, team, crc) for team, crc in arrived.items()}
            late = (announced | before.senders) - arrived.keys()
            if deadline < math.inf and (overdue or not late):
                return self._close(turn.shared, updates, late)
            self._sleep(self._pause / (3 if turn.offer else 1))
        return None

    def _send(self, shared: Shared, weights: Tensor, work: Work) -> bool:
        if self._own is None:
            if not (change := weights - shared.weights).norm().isfinite():
                logger.warning("warning: our weights are not finite, so we take the shared ones")
                return False
            self._own = Update.encode(change, shared.record, self.team, work, self._compressor)
            self._updates[self.team, self._own.checksum] = self._own
        self.ledger.write_update(self._own)
        return True

    def _fetch(self, before: Record, team: int, checksum: int) -> Update | None:
        if (team, checksum) not in self._updates:
            try:
                self._updates[team, checksum] = self.ledger.update(before, team, checksum)
            except UnusableError:
                self._updates[team, checksum] = None
        return self._updates[team, checksum]

    def _close(self, shared: Shared, updates: dict[int, Update | None], late: set[int]) -> Outcome:
        before, (members, norm) = shared.record, screen(updates, shared)
        counted = [each for member in members if member.share and (each := updates[member.team])]
        # A team that gave half as much as the others counts for less than a whole one.
        shares = [member.share for member in members]
        teams = sum(shares) ** 2 / (sum(share**2 for share in shares) or 1)
        lr, momentum = self.config.outer_settings(teams)
        record = before._replace(
            round=before.round + 1,
            step=max([before.step] + [update.about.work.step for update in counted]),
            members=sorted(members + [Member(team, fault="late") for team in late]),
            lr=lr,
            momentum=momentum,
            typical_norm=norm,
        )
        if not self.ledger.close(record):
            return self._outcome(shared, self.ledger.record(record.round) or record)
        outcome = self._outcome(shared, record)
        if record.round % self.config.checkpoint_rounds == 0:
            self._keeper.submit(partial(self._keep, outcome.shared))
        return outcome

    def _outcome(self, old: Shared, record: Record) -> Outcome:
        new = self._follow(old, record)
        for member in record.members:
            fault = member.fault and f"team {member.team} {EXPLANATIONS[member.fault]}"
            self._notices.update(member.team, fault)
        sent = self._own and (self.team, self._own.checksum)
        ours = next((each for each in record.members if each[:2] == sent), Member(self.team))
        # Changes made to weights that the others have long left behind would do harm.
        if ours.fault in _DIVERGED or new.record.round > record.round + 1:
            return Outcome(new, None)
        move = new.weights - old.weights
        if self._own and ours.share:
            # The outer step takes the place of what we sent. The rest of our progress is kept.
            return Outcome(new, move.sub_(self._own.decode(len(move))), ours.steps)
        return Outcome(new, move)

    def _follow(self, shared: Shared, record: Record | None = None) -> Shared:
        """Apply every round that has closed since, or start from a checkpoint if they are gone."""
        while record := record or self.ledger.record(shared.record.round + 1):
            if record.run != shared.record.run:
                raise UnusableError(f"round {record.round} belongs to another run")
            try:
                changes = (self._change(shared, each) for each in record.members if each.share)
                shared = shared.after(record, changes)
            except (FileNotFoundError, UnusableError):
                shared = self._newer_checkpoint(record.run, shared.record.round)
            record = None
        return shared

    def _change(self, shared: Shared, member: Member) -> tuple[Tensor, float]:
        update = self._updates.get(member[:2])
        if update is None or update.about.round != shared.record.round + 1:
            update = self.ledger.update(shared.record, member.team, member.checksum)
        return update.decode(len(shared.weights)), member.share

    def _newer_checkpoint(self, run: str, than: int) -> Shared:
        for number in self.ledger.checkpoints(run):
            with suppress(FileNotFoundError, UnusableError):
                if number > than:
                    return self.ledger.checkpoint(run, number)
        raise UnusableError(f"the files of round {than + 1} are missing or damaged")

    def _keep(self, shared: Shared) -> None:
        try:
            self.ledger.write_checkpoint(shared)
            self.ledger.remove_old(shared.record.run)
        except OSError as error:
            logger.warning(f"warning: cannot keep {error.filename} up to date: {error.strerror}")

    def _trouble(self, error: Exception | None) -> None:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, OSError) and self._notices.stands("store"):
            return  # Each request that fails has other words for one outage.
        fault = f"cannot average through {self.ledger.bucket.root}: {cause}; training goes on"
        self._notices.update("store", fault if error else None)

    def _sleep(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

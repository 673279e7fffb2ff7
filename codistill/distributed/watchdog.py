"""A thread beside each rank, through which the job stops as one: on a signal, error or stall.

It talks only to the job's key-value store. So it works while the rank is stuck in a collective,
and the teams need not meet at every step to ask whether to stop.
"""

import json
import os
import signal
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from types import TracebackType
from typing import NoReturn, Self

import torch.distributed as dist
from torch.distributed import DistError, Store

from codistill.distributed.host import STOP_SIGNALS
from codistill.distributed.rendezvous import DistContext
from codistill.distributed.startup import barrier
from codistill.distributed.teams import Teams
from codistill.errors import abridged, explain, logger

_POLL_SECONDS = 0.2
_ANSWER_SECONDS = 4.0
"""A rank that takes longer to answer a roll call counts as dead."""
_REPORT_SECONDS = 3 * _ANSWER_SECONDS
"""Ample time for a roll call and for every rank to report."""
_LEAD_SECONDS = 5.0
"""How far a team may run ahead. The others must be able to catch up within a grace period."""


class Unwatched:
    """What stands for a watchdog in a process that trains alone, outside any job."""

    def waiting_for(self, activity: str) -> None:
        return

    def may_begin(self, step: int) -> bool:
        return True

    def stop_here(self) -> None:
        return


class Watchdog:
    def __init__(self, context: DistContext, timeout: float) -> None:
        self.context, self.timeout = context, timeout
        self._store = self.new_store()
        self._teams: Teams | None = None
        self._training = False
        self._activity, self._since = "", time.monotonic()
        self._lock = threading.Lock()
        self._step = 0  # The latest step that this rank has been let begin.
        self._begun: deque[tuple[float, int]] = deque()
        self._slowest = 0
        self._signalled = self._holding = False
        self._stop_step: int | None = None
        self._alive = context.world_size
        self._done, self._closed = threading.Event(), threading.Event()
        self._cause, self._patience = "", timeout
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def new_store(self) -> Store:
        """A connection for one thread, which another's blocking calls cannot hold up."""
        return self.context.store.clone()  # type: ignore[attr-defined]

    def waiting_for(self, activity: str) -> None:
        """Say what the rank needs next. That restarts the timeout."""
        self._activity, self._since = activity, time.monotonic()

    def begin_training(self, teams: Teams | None, step: int) -> None:
        """From here on there is something to save, so a signal asks for an orderly stop.

        A teacher's rank is in no team.
        """
        self._step = self._slowest = step
        self._teams, self._training = teams, True
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def may_begin(self, step: int) -> bool:
        """Whether to run `step`. After a signal, every rank gets its first no at the same step."""
        self.waiting_for("the slowest team to catch up")
        needed = 0
        while self._begun and self._begun[0][0] < time.monotonic() - _LEAD_SECONDS:
            needed = self._begun.popleft()[1]
        while self._slowest < needed and not self._holding:
            time.sleep(_POLL_SECONDS / 4)
        with self._lock:
            if not self._holding:
                self._step = step
                self._begun.append((time.monotonic(), step))
                return True
        while self._stop_step is None:
            time.sleep(_POLL_SECONDS / 4)
        return step <= self._stop_step

    def stop_here(self) -> None:
        """As on a signal, but this rank begins no step until the job has agreed where to stop."""
        self._signalled = True
        while not self._holding:
            time.sleep(_POLL_SECONDS / 4)

    def __enter__(self) -> Self:
        self._thread.start()
        threading.Thread(target=self._guard, name="store guard", daemon=True).start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._close(error)
        finally:
            self._closed.set()

    def _close(self, error: BaseException | None) -> None:
        message = explain(error) if error else None
        if error is None:
            barrier()  # No rank needs this one's answers any more.
        else:  # If the store is frozen too, the guard soon reports this error in our place.
            self._cause = f"{message or repr(error)}; also, "
            self._since = time.monotonic()
            self._patience = 0
        self._done.set()
        self._thread.join()
        if error is None:
            barrier()  # Nor the store, which may live in rank 0.
            dist.destroy_process_group()
        elif message:
            self._fail(message)
        elif isinstance(error, DistError) or "gloo" in str(error).lower():
            self._fail_with_roll_call("lost its connection to another rank")
        else:  # A bug: tell the others, and let the traceback through.
            with suppress(DistError):
                self._post_error(f"rank {self.context.rank} failed with {error!r}")

    def _watch(self) -> None:
        try:
            while not self._done.wait(_POLL_SECONDS):
                if self._signalled and not self._holding:
                    self._store.set("stop", "")
                self._answer()
                if self._training and not self._holding:
                    self._share_progress(self._teams)
                    if self._store.check(["stop"]):
                        self._agree_to_stop()
                if time.monotonic() - self._since > self.timeout:
                    self._fail_with_roll_call(f"waited longer than --timeout {self.timeout:g} s")
        except DistError:
            self._exit(f"lost the job's store on rank 0's node, while waiting for {self._activity}")

    def _guard(self) -> None:
        """A call to a frozen store never returns, so this thread makes none."""
        while not self._closed.wait(_POLL_SECONDS):
            if time.monotonic() - self._since > self._patience + _REPORT_SECONDS:
                logger.warning(
                    f"error on rank {self.context.rank}: {self._cause}the job's store on rank 0's "
                    f"node does not answer, so that node is frozen or cut off. With --timeout "
                    f"{self.timeout:g} s, this rank was {self._status()}"
                )
                os._exit(2)

    def _share_progress(self, teams: Teams | None) -> None:
        if teams is None or teams.team_rank:
            self._slowest = 1 << 62  # A leader holds back its team, and so their teacher.
            return
        self._store.set(f"progress/{teams.team}", str(self._step))
        keys = [f"progress/{team}" for team in range(teams.num_teams)]
        if self._store.check(keys):
            self._slowest = min(map(int, self._store.multi_get(keys)))

    def _agree_to_stop(self) -> None:
        """Each rank holds at the step it has begun. The furthest of those is where all stop."""
        with self._lock:
            self._holding = True
        steps = self._roll_call("stop", self._step)
        if silent := [str(rank) for rank, step in enumerate(steps) if step is None]:
            self._fail(f"told to stop, but rank(s) {abridged(silent)} are gone; no new snapshot")
        self._stop_step = max(steps)
        if self.context.rank == 0:
            logger.warning(f"told to stop: saving at step {self._stop_step}")

    def _answer(self) -> None:
        """Follow another rank's error, and take part in its inquiry."""
        if self._store.check(["error"]):
            self._fail("")
        if self._store.check(["inquiry"]):
            self._store.set(f"status/{self.context.rank}", json.dumps(self._status()))

    def _status(self) -> str:
        return f"waiting for {self._activity}" + f" in step {self._step}" * self._training

    def _roll_call(self, name: str, answer: object) -> list:
        """Every rank's answer, with None for those that give none in time."""
        self._store.set(f"{name}/{self.context.rank}", json.dumps(answer))
        keys = [f"{name}/{rank}" for rank in range(self.context.world_size)]
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                given = {key: self._store.get(key) for key in keys if self._store.check([key])}
                self._alive = len(given)
                return [json.loads(given.get(key, "null")) for key in keys]
            self._answer()
            time.sleep(_POLL_SECONDS / 4)
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def _fail_with_roll_call(self, cause: str) -> NoReturn:
        ranks: dict[str, list[str]] = defaultdict(list)
        with suppress(DistError):
            self._store.set("inquiry", "")
            for rank, status in enumerate(self._roll_call("status", self._status())):
                ranks[status or "dead or frozen"].append(str(rank))
        report = "; ".join(f"rank(s) {abridged(n)}: {status}" for status, n in ranks.items())
        self._fail(f"rank {self.context.rank} {cause}. {report or f'It was {self._status()}'}")

    def _post_error(self, message: str) -> str:
        """The first error in the job is the cause, and the one that every rank reports."""
        return self._store.compare_set("error", "", message).decode()

    def _fail(self, message: str) -> NoReturn:
        with suppress(DistError):
            message = self._post_error(message)
        self._exit(message)

    def _exit(self, message: str) -> NoReturn:
        place = f" on rank {self.context.rank}" * (self.context.world_size > 1)
        logger.error(f"error{place}: {message}")
        # A launcher kills the other ranks once one exits, so give them time to report too.
        with suppress(DistError):
            deadline = time.monotonic() + 10 * _POLL_SECONDS
            told = self._store.add("told", 1)
            while told < self._alive and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 4)
                told = self._store.add("told", 0)
        time.sleep(_POLL_SECONDS * (self.context.rank == 0))  # They may still be asking its store.
        os._exit(2)  # The main thread may be inside a collective that will never finish.

"""Work on a store that goes on beside training, and whose faults never stop it."""

import atexit
import threading
from collections.abc import Callable

from codistill.errors import logger

_EXIT_SECONDS = 10.0


class BackgroundWorker:
    """A thread that runs the latest task it was given, and drops any that it fell behind on.

    It is a daemon, so that a store that hangs cannot keep the process alive.
    """

    def __init__(self, name: str) -> None:
        self._changed = threading.Condition()
        self._next: Callable[[], None] | None = None
        self._busy = False
        threading.Thread(target=self._serve, name=name, daemon=True).start()
        atexit.register(self.finish)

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

    def finish(self) -> None:
        """Give the tasks a few seconds to end."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._busy or self._next), _EXIT_SECONDS)


class Notices:
    """Warns of a fault once, and again only if it changes or comes back."""

    def __init__(self) -> None:
        self._latest: dict[object, str | None] = {}

    def update(self, subject: object, fault: str | None) -> None:
        if fault and fault != self._latest.get(subject):
            logger.warning(f"warning: {fault}")
        self._latest[subject] = fault

    def stands(self, subject: object) -> bool:
        return bool(self._latest.get(subject))

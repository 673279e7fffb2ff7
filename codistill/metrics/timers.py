"""Where the host's time goes. It never waits for a device, which may be running behind."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PARTS = ("data", "peer", "optimizer", "exchange", "evaluation", "snapshot")
"""What is left is the model's own forward and backward pass."""


class Timers:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[part] += time.monotonic() - start

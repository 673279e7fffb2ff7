"""Running a step's tasks here, in a pool of processes or on Ray, and showing their progress."""

import gc
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from codistill.data.prepare.config import PrepareConfig
from codistill.distributed.host import available_cores, end_with_parent
from codistill.errors import InputError

Result = TypeVar("Result")

BYTES_FOR_A_WORKER = 1 << 21
"""With less, a process takes longer to start than it saves."""
_QUIET_BYTES = 1 << 20
_LONGEST_SILENCE = 60


class Progress(tqdm):
    """A bar on a terminal. A log gets lines, which come less often as the work goes on."""

    def __init__(self, doing: str, size: int) -> None:
        """Less work than a megabyte is done in silence."""
        self._logs, self._size, self._logged = not sys.stderr.isatty(), size, 0.0
        how: dict[str, Any] = {"unit": "B", "unit_scale": True, "smoothing": 0, "miniters": 1}
        if self._logs:
            how["bar_format"] = "{desc}: {percentage:.0f}% after {elapsed}, {remaining} left"
        super().__init__(desc=doing, total=size, disable=size < _QUIET_BYTES, **how)

    def close(self) -> None:
        if not self._logs:
            super().close()
        elif not self.disable:  # tqdm's own would leave a blank line.
            self.display()
            self.disable = True

    def advance(self, size: float) -> None:
        """The total is a guess, which may prove too small."""
        self.update(min(size, self._size - self.n))

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if not self._logs:
            super().display(msg, pos)
        elif self.n > self._logged:
            print(self, file=sys.stderr, flush=True)
            self._logged, self.mininterval = self.n, min(3 * self.mininterval, _LONGEST_SILENCE)


class Step(NamedTuple):
    name: str
    """Of the files that show which of its tasks are done."""
    doing: str
    do: Callable[[Any, int, "Workers", Progress], None]
    """It takes the job and a task's number."""


class Workers:
    """This process alone, unless it can `submit` a function and its arguments to `count` others."""

    def __init__(
        self, job: Any, submit: Callable[..., Future] | None = None, count: int = 0
    ) -> None:
        self.job, self._submit, self._count = job, submit, count

    def run(self, step: Step, sizes: dict[int, int]) -> None:
        """Do the tasks that have these numbers and sizes.

        A task that is more than a worker's part of the whole runs here, and shares out its batches.
        """
        total = sum(sizes.values())
        with Progress(step.doing, total) as progress:
            sent = {}
            for number, size in sizes.items():
                if self._submit and size * self._count <= total:
                    sent[number] = size
                else:
                    before = progress.n
                    step.do(self.job, number, self, progress)
                    progress.advance(before + size - progress.n)
            if self._submit:
                futures = {self._submit(_do_alone, (step, n)): size for n, size in sent.items()}
                for future in as_completed(futures):
                    future.result()
                    progress.advance(futures[future])

    def map(self, function: Callable[[Any, Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """`function(job, item)` for each item, in order and with only a few items in memory."""
        pending: deque[Future] = deque()
        for item in items:
            if not self._submit:
                yield function(self.job, item)
                continue
            pending.append(self._submit(function, item))
            if len(pending) > 2 * self._count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _do_alone(job: Any, task: tuple[Step, int]) -> None:
    step, number = task
    step.do(job, number, Workers(job), Progress(step.doing, 0))


@contextmanager
def start_workers(job: Any, config: PrepareConfig, size: int) -> Iterator[Workers]:
    """For `size` bytes of text."""
    count = min(config.num_workers or available_cores(), size // BYTES_FOR_A_WORKER)
    if config.ray_address:
        with _ray(job, config.ray_address) as submit:
            yield Workers(job, submit)  # It counts as none, so that it gets only whole tasks.
    elif count > 1:
        with _pool(job, count) as submit:
            yield Workers(job, submit, count)
    else:
        yield Workers(job)


@contextmanager
def _pool(job: Any, count: int) -> Iterator[Callable[..., Future]]:
    spawn = multiprocessing.get_context("spawn")  # The tokenizer's threads do not survive a fork.
    with ProcessPoolExecutor(count, spawn, _start_worker, (job,)) as pool:
        try:
            yield lambda function, item: pool.submit(_call, function, item)
        except BaseException:
            for worker in pool._processes.values():  # Otherwise each would finish its task first.
                worker.kill()
            raise


_job: Any = None
"""In a worker of the pool, which keeps its caches from task to task."""


def _start_worker(job: Any) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.set_threshold(1 << 20)  # It would search millions of lists of tokens, and find no cycle.


def _call(function: Callable[[Any, Any], Result], item: Any) -> Result:
    return function(_job, item)


@contextmanager
def _ray(job: Any, address: str) -> Iterator[Callable[..., Future]]:
    """Ray repeats the tasks of a node that is lost."""
    try:
        import ray
    except ImportError:
        raise InputError("--ray_address needs the 'ray' extra; install it") from None
    try:
        ray.init(address, runtime_env={"env_vars": {"TOKENIZERS_PARALLELISM": "false"}})
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot reach --ray_address {address}: {error}") from None
    try:
        shared, remote = ray.put(job), ray.remote(lambda function, job, item: function(job, item))
        yield lambda function, item: remote.remote(function, shared, item).future()
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise OSError(f"Ray failed: {error}; run the same command again") from error
    finally:
        ray.shutdown()

"""From requests for samples to rows, ahead of the training loop."""

import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset

from codistill.data.masking import Masker
from codistill.data.order import Order
from codistill.data.rows import Rows, concatenate
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, Shard, Summary
from codistill.data.shards.streaming import RemoteShard
from codistill.distributed.host import (
    STOP_SIGNALS,
    end_with_parent,
    reuse_freed_memory,
    settle_before_fork,
)
from codistill.errors import InputError


class Request(NamedTuple):
    seed: int
    """Names the stream."""
    first: int
    size: int
    part: int = 0
    parts: int = 1
    """The rows are dealt into this many parts, of which only `part` is wanted."""
    extra_masking: float = 0.0
    """The share of tokens to mask besides the usual ones, where masks are drawn afresh."""

    def own_slice(self) -> tuple[int, int]:
        """The part's first sample and size, where samples are so alike that none need be dealt."""
        size = self.size // self.parts
        return self.first + self.part * size, size

    def deal(self, lengths: np.ndarray) -> np.ndarray:
        """The part's rows. Longest first, they go to and fro, which evens out the tokens."""
        if self.parts == 1:
            return np.arange(len(lengths))
        turns = np.arange(len(lengths)) % (2 * self.parts)
        mine = np.minimum(turns, 2 * self.parts - 1 - turns) == self.part
        return np.sort(np.argsort(-lengths, kind="stable")[mine])


class SampleSource(ABC):
    """The rows for a request. They depend on nothing else, such as who reads them or when."""

    @property
    @abstractmethod
    def remote(self) -> bool:
        """Whether it reads from a store."""

    @abstractmethod
    def read(self, request: Request) -> Rows:
        """A row for each sequence. A packed sample brings several."""

    @abstractmethod
    def close(self) -> None:
        """Close any open files. The next `read` opens them again."""

    def load(self, request: Request) -> Any:
        """The rows, to which a subclass may add."""
        return self.read(request)


class Samples(SampleSource):
    """Rows as HDF5 shards store them, or with fresh masks."""

    def __init__(
        self,
        shards: Sequence[Shard],
        summaries: Sequence[Summary],
        limits: Limits,
        masker: Masker | None = None,
    ) -> None:
        self.reader = Reader(shards, limits, summaries)  # It opens nothing until a worker asks.
        self.order, self.masker = Order([summary.rows for summary in summaries]), masker

    @property
    def remote(self) -> bool:
        return any(isinstance(shard.path, RemoteShard) for shard in self.reader.shards)

    def locate(self, request: Request) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Runs of `(shard, block, sequences in the block, how many each sample has)`."""
        for shard, block, index in self.order.locate(request.seed, request.first, request.size):
            yield shard, block, *self.reader.sequences(shard, block, index)

    def read(self, request: Request) -> Rows:
        runs = [
            (self.reader.block(s, b).take(n), counts) for s, b, n, counts in self.locate(request)
        ]
        rows = concatenate([rows for rows, _ in runs])
        rows = rows.take(dealt := request.deal(rows.lengths))
        if self.masker:
            counts = np.concatenate([counts for _, counts in runs])
            samples = np.repeat(np.arange(request.size), counts)
            within = np.arange(len(samples)) - np.searchsorted(samples, samples)
            keys = request.first + samples + (within << 48)
            masked = (rows.labels >= 0).sum(1) + (request.extra_masking * rows.lengths).astype(int)
            rows = self.masker.mask(
                rows, np.minimum(masked, rows.lengths), request.seed, keys[dealt]
            )
        return rows

    def close(self) -> None:
        self.reader.close()


class _Answers(Dataset):
    def __init__(self, answer: Callable[[Request], Any]) -> None:
        self.answer = answer

    def __getitem__(self, request: Request) -> Any:
        try:
            return self.answer(request)
        except InputError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.


def prefetch(
    samples: SampleSource,
    requests: Iterable[Request],
    workers: int,
    answer: Callable[[Request], Any] | None = None,
) -> Iterator[Any]:
    """Answer the requests in order, from `workers` processes that read `samples` ahead."""
    samples.close()  # HDF5 handles do not survive a fork.
    loader = DataLoader(
        _Answers(answer or samples.load),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        prefetch_factor=4 if workers else None,
        collate_fn=_unchanged,
        worker_init_fn=_start_worker,
        multiprocessing_context=_spawning() if workers and samples.remote else None,
    )
    if workers:
        settle_before_fork()
    # Workers inherit the mask, which shields them until `_start_worker` has run.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        answers = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for rows in answers:
        if isinstance(rows, InputError):
            raise rows
        yield rows


def _spawning() -> str:
    """The stores' clients run threads and event loops, and are not safe to use after a fork."""
    # This helper unblocks signals as it starts, and warns of leaks after a job that is ended.
    sys.warnoptions.append("ignore:resource_tracker")
    resource_tracker.ensure_running()
    return "spawn"


def _unchanged(rows: Any) -> Any:
    return rows


def _start_worker(worker: int) -> None:
    """Schedulers signal every process of a job. Workers end with their rank, not before it."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent()
    reuse_freed_memory()

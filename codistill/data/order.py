"""Which row is sample n of a stream."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from codistill.data.seeds import derive_seed
from codistill.data.shards.hdf5 import BLOCK_ROWS


class Order:
    """An endless sequence of epochs, as a pure function of a stream's seed and an index.

    Each epoch shuffles the shards, then the blocks of each shard, then the rows of each block,
    so that reads stay local.
    """

    def __init__(self, shard_rows: Sequence[int]) -> None:
        self.shard_rows = tuple(shard_rows)
        self.total = sum(shard_rows)

    def locate(self, seed: int, first: int, count: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """Samples `first` to `first + count`, as runs of `(shard, block, rows in the block)`."""
        while count:
            epoch, at = divmod(first, self.total)
            shard, at = _find(self.shard_rows, derive_seed(seed, epoch), at)
            whole, rest = divmod(self.shard_rows[shard], BLOCK_ROWS)
            blocks = (BLOCK_ROWS,) * whole + (rest,)
            block, at = _find(blocks, derive_seed(seed, epoch, shard), at)
            rows = _permutation(blocks[block], derive_seed(seed, epoch, shard, block))
            rows = rows[at : at + count]
            yield shard, block, rows
            first, count = first + len(rows), count - len(rows)


def _find(sizes: tuple[int, ...], seed: int, index: int) -> tuple[int, int]:
    """With the parts shuffled and laid end to end: which holds `index`, and how far in."""
    order, ends = _layout(sizes, seed)
    place = int(np.searchsorted(ends, index, side="right"))
    part = int(order[place])
    return part, index - (int(ends[place]) - sizes[part])


@lru_cache(maxsize=8)
def _layout(sizes: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    order = _permutation(len(sizes), seed)
    return order, np.array(sizes)[order].cumsum()


@lru_cache(maxsize=8)
def _permutation(size: int, seed: int) -> np.ndarray:
    # NumPy keeps a bit generator's stream from release to release, but not `Generator.shuffle`'s.
    return np.random.PCG64(seed).random_raw(size).argsort(kind="stable")

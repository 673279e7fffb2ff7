"""Reading every row of some shards, to describe them and to find the bad ones."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from codistill.data.hdf5 import Limits
from codistill.data.shards import Reader, Shard, Splits
from codistill.utils.errors import InputError


def survey(splits: Splits, limits: Limits) -> Iterator[tuple[str, bool]]:
    """A line for each shard and for each split, and whether it is sound."""
    for split, shards in splits._asdict().items():
        totals, bad = np.zeros(4, int), 0
        for shard in shards:
            try:
                line, counts = _describe(shard, limits)
            except InputError as error:
                bad += 1
                yield f"BAD {error}", False
            else:
                totals += counts
                yield f"ok  {shard}  {line}", True
        if shards:
            yield f"{split}: {len(shards) - bad:,} sound, {bad:,} bad; {_counted(*totals)}", not bad


def _describe(shard: Shard, limits: Limits) -> tuple[str, np.ndarray]:
    with closing(Reader([shard], limits)) as reader:
        rows = reader.summary(0).rows
        counts, longest, highest = np.array([rows, 0, 0, 0]), 0, 0
        for block in reader.in_order():
            counts += 0, block.size, block.lengths.sum(), (block.labels >= 0).sum()
            longest = max(longest, block.lengths.max())
            highest = max(highest, block.input_ids.max(), block.labels.max())
        about = f"{reader.kind(0)}, {_counted(*counts)}, longest {longest}, highest id {highest}"
    return about, counts


def _counted(rows: int, sequences: int, tokens: int, masked: int) -> str:
    packed = f" of {sequences:,} sequences" * bool(sequences != rows)
    return f"{rows:,} rows{packed}, {tokens:,} tokens, {masked / max(1, tokens):.1%} masked"

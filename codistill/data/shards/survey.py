"""Reading every row of some shards, to describe them and to find the bad ones."""

import zlib
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, Shard, Splits
from codistill.data.shards.tokens import Header, TokenStream
from codistill.errors import InputError

_TOKENS_AT_A_TIME = 1 << 22


def survey(splits: Splits, limits: Limits) -> Iterator[tuple[str, bool]]:
    """A line for each shard and for each split, and whether it is sound."""
    for split, shards in splits._asdict().items():
        totals, bad = np.zeros(4, int), 0
        for shard in shards:
            try:
                line, counts = (_describe_tokens if shard.holds_tokens else _describe)(
                    shard, limits
                )
            except InputError as error:
                bad += 1
                yield f"BAD {error}", False
            else:
                totals += counts
                yield f"ok  {shard}  {line}", True
        if shards:
            counted = f"{totals[2]:,} tokens" if shards[0].holds_tokens else _counted(*totals)
            yield f"{split}: {len(shards) - bad:,} sound, {bad:,} bad; {counted}", not bad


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


def _describe_tokens(shard: Shard, limits: Limits) -> tuple[str, np.ndarray]:
    header, checksum, highest = Header.read(shard.path), 0, 0
    limits.check_tokenizer(header.tokenizer, f"{shard}: ")
    with closing(TokenStream([shard.path], [header])) as stream:
        for start in range(0, stream.size, _TOKENS_AT_A_TIME):
            part = stream.read(np.array([start]), min(_TOKENS_AT_A_TIME, stream.size - start))
            checksum = zlib.crc32(part.astype(header.dtype).tobytes(), checksum)
            highest = max(highest, part.max())
    if checksum != header.crc32:
        raise InputError(f"{shard} fails its checksum; replace or remove it")
    if highest >= limits.vocab_size:
        raise InputError(f"{shard} has token id {highest}, outside the model's vocab_size")
    about = f"{header.tokens:,} tokens in {header.documents:,} documents, highest id {highest}"
    return about, np.array([0, 0, header.tokens, 0])


def _counted(rows: int, sequences: int, tokens: int, masked: int) -> str:
    packed = f" of {sequences:,} sequences" * bool(sequences != rows)
    return f"{rows:,} rows{packed}, {tokens:,} tokens, {masked / max(1, tokens):.1%} masked"

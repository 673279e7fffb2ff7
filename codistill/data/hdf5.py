"""The classic HDF5 shard format: between its six datasets and `Rows`."""

from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from codistill.data.rows import Rows
from codistill.errors import InputError

FORMAT_VERSION = 1
BLOCK_ROWS = 1024
"""Rows that are stored, read and shuffled together."""

_DATASETS = {
    "input_ids": "i4",
    "input_mask": "i1",
    "segment_ids": "i1",
    "masked_lm_positions": "i4",
    "masked_lm_ids": "i4",
    "next_sentence_labels": "i1",
}


class Limits(NamedTuple):
    """What the model can take."""

    vocab_size: int
    max_length: int
    segments: int | None
    """None for a model that ignores segments."""


def append_rows(path: Path, rows: Rows, slots: int) -> None:
    """Add rows to a shard, creating it if need be. `slots` is the most masks in a row."""
    row, column = np.nonzero(rows.labels >= 0)
    slot = np.arange(len(row)) - np.searchsorted(row, row)
    positions, ids = np.zeros((2, rows.size, slots), np.int32)
    positions[row, slot], ids[row, slot] = column, rows.labels[row, column]
    mask = np.arange(rows.input_ids.shape[1]) < rows.lengths[:, None]
    arrays = rows.input_ids, mask, rows.segment_ids, positions, ids, rows.next_sentence_labels
    with h5py.File(path, "a", locking=False) as file:
        file.attrs["codistill_format"] = FORMAT_VERSION
        for (name, dtype), array in zip(_DATASETS.items(), arrays, strict=True):
            width = array.shape[1:]
            if name not in file:
                file.create_dataset(
                    name,
                    (0, *width),
                    dtype,
                    maxshape=(None, *width),
                    chunks=(BLOCK_ROWS, *width),
                    compression="gzip",
                    compression_opts=1,
                    shuffle=True,
                    track_times=False,
                )
            file[name].resize(len(file[name]) + rows.size, axis=0)
            file[name][-rows.size :] = array.astype(dtype)


def check_layout(file: h5py.File) -> tuple[int, int]:
    """The shard's rows and length, if its datasets fit together."""
    if file.attrs.get("codistill_format", 1) > FORMAT_VERSION:
        raise InputError("a newer codistill wrote it; upgrade to read it")
    if missing := [name for name in _DATASETS if not isinstance(file.get(name), h5py.Dataset)]:
        raise InputError(f"it lacks {', '.join(missing)}; expected a fixed-length BERT shard")
    shapes = {name: file[name].shape for name in _DATASETS}
    ids, mask, segments, positions, labels, pairs = shapes.values()
    fits = len(ids) == len(positions) == 2 and ids == mask == segments and positions == labels
    if not fits or positions[0] != ids[0] or pairs not in (ids[:1], (ids[0], 1)):
        raise InputError(f"its datasets' shapes do not fit together: {shapes}; make it again")
    for name in _DATASETS:
        if file[name].dtype.kind not in "iub":
            raise InputError(f"its {name} holds {file[name].dtype}, not integers; make it again")
    return ids


def read_block(file: h5py.File, block: int, limits: Limits) -> Rows:
    """Read one block, and refuse any value that the model could not take."""
    first = block * BLOCK_ROWS
    ids, mask, segments, positions, targets, pairs = (
        file[name][first : first + BLOCK_ROWS].astype(np.int64) for name in _DATASETS
    )
    lengths, pairs = mask.sum(1), pairs.reshape(-1)
    real = np.arange(ids.shape[1]) < lengths[:, None]
    used = np.logical_and.accumulate(positions != 0, axis=1)

    def require(valid: np.ndarray, values: np.ndarray, message: str) -> None:
        if not valid.all():
            where = tuple(np.argwhere(~valid)[0])
            raise InputError(f"row {first + where[0]} has {message.format(values[where])}")

    def within(values: np.ndarray, stop: int | np.ndarray, counted: np.ndarray) -> np.ndarray:
        return ((values >= 0) & (values < stop)) | ~counted

    past_vocabulary = (
        f"token id {{}}, outside the model's vocab_size of {limits.vocab_size}; "
        "use a config whose vocab_size matches the vocabulary that made the shards"
    )
    require(mask == real, mask, "an input_mask that is not ones then zeros; make it again")
    require(lengths > 0, lengths, "no tokens; make it again")
    require(
        lengths <= limits.max_length,
        lengths,
        f"{{}} tokens, more than the model's max_position_embeddings of {limits.max_length}; "
        "raise that, or prepare shards with a smaller --max_seq_length",
    )
    require(within(ids, limits.vocab_size, real), ids, past_vocabulary)
    require(within(targets, limits.vocab_size, used), targets, past_vocabulary)
    require(
        within(positions, lengths[:, None], used),
        positions,
        "masked position {}, outside its tokens; make it again",
    )
    if limits.segments:
        message = f"segment id {{}}; raise the model's type_vocab_size of {limits.segments}"
        require(within(segments, limits.segments, real), segments, message)
        require((pairs == 0) | (pairs == 1), pairs, "next-sentence label {}, not 0 or 1")

    labels = np.full(ids.shape, -1, np.int32)
    labels[np.nonzero(used)[0], positions[used]] = targets[used]
    return Rows(ids.astype(np.int32), segments.astype(np.int8), lengths, labels, pairs)

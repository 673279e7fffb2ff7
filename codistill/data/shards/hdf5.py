"""HDF5 shards: between their datasets and `Rows`. We write the classic, fixed-length kind."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from codistill.data.rows import Rows
from codistill.data.shards.ragged import padded, unpacked
from codistill.data.tokenizer.vocabulary import Vocabulary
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
_SIZES = "packed_input_len"
_NEEDED = [name for name in _DATASETS if name != "input_mask"]

Datasets = Mapping[str, h5py.Dataset]


class Limits(NamedTuple):
    """What the model can take."""

    vocab_size: int
    max_length: int
    segments: int | None
    """None for a model that ignores segments."""
    vocabulary: Vocabulary | None = None
    """The model's, if it is known."""

    def check_tokenizer(self, fingerprint: str | None, prefix: str = "") -> None:
        if fingerprint and self.vocabulary and not self.vocabulary.reads(fingerprint):
            raise InputError(
                f"{prefix}it was made with another tokenizer than the one in use; prepare its "
                "text again, with the model as --tokenizer"
            )


class Block(NamedTuple):
    rows: Rows
    """One for each sequence."""
    counts: np.ndarray | None
    """If the shard is packed, the sequences in each of its rows."""


class _DeferredErrors(io.FileIO):
    """Raises a failed write's error only once it is closed. HDF5 crashes if it meets one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self.error:
            raise self.error


def append_rows(path: Path, rows: Rows, slots: int, tokenizer: str | None = None) -> None:
    """Add rows to a shard, creating it if need be.

    `slots` is the most masks in a row, and `tokenizer` the fingerprint of the one that made them.
    """
    row, column = np.nonzero(rows.labels >= 0)
    slot = np.arange(len(row)) - np.searchsorted(row, row)
    positions, ids = np.zeros((2, rows.size, slots), np.int32)
    positions[row, slot], ids[row, slot] = column, rows.labels[row, column]
    mask = np.arange(rows.input_ids.shape[1]) < rows.lengths[:, None]
    arrays = rows.input_ids, mask, rows.segment_ids, positions, ids, rows.next_sentence_labels
    mode = "r+" if path.exists() else "w"
    with (
        _DeferredErrors(path, "r+" if path.exists() else "w+") as raw,
        h5py.File(raw, mode) as file,
    ):
        file.attrs["codistill_format"] = FORMAT_VERSION
        if tokenizer:
            file.attrs["tokenizer"] = tokenizer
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


def open_datasets(file: h5py.File) -> Datasets:
    """Hold on to these: opening one is slow, and its cache of chunks goes when it closes."""
    return {name: file[name] for name in (*_DATASETS, _SIZES) if name in file}


def kind_of(file: Datasets) -> str:
    if _SIZES in file:
        return "packed"
    return "variable-length" if _is_ragged(file.get("input_ids")) else "fixed-length"


def check_layout(file: h5py.File) -> int:
    """The shard's rows, if its datasets fit together."""
    if file.attrs.get("codistill_format", 1) > FORMAT_VERSION:
        raise InputError("a newer codistill wrote it; upgrade to read it")
    kind = kind_of(file)
    names = _NEEDED + {"packed": [_SIZES], "fixed-length": ["input_mask"]}.get(kind, [])
    if missing := [name for name in names if not isinstance(file.get(name), h5py.Dataset)]:
        raise InputError(f"it lacks {', '.join(missing)}; expected a {kind} BERT shard")
    shapes = {name: file[name].shape for name in names}
    ids, segments, positions, labels, pairs, *last = shapes.values()
    fits = ids == segments and positions == labels and len({s[:1] for s in shapes.values()}) == 1
    fits &= all(len(shapes[name]) == 2 - _is_ragged(file[name]) for name in _NEEDED[:4])
    fits &= last in ([], [pairs if kind == "packed" else ids])
    if not fits or (kind != "packed" and pairs[1:] not in ((), (1,))):
        raise InputError(f"its datasets' shapes do not fit together: {shapes}; make it again")
    for name in names:
        dtype = np.dtype(h5py.check_vlen_dtype(file[name].dtype) or file[name].dtype)
        if dtype.kind not in "iub":
            raise InputError(f"its {name} holds {dtype}, not integers; make it again")
    return ids[0]


def _is_ragged(dataset: object) -> bool:
    return isinstance(dataset, h5py.Dataset) and h5py.check_vlen_dtype(dataset.dtype) is not None


def read_block(file: Datasets, block: int, limits: Limits) -> Block:
    """Read one block, and refuse any value that the model could not take."""
    first, kind = block * BLOCK_ROWS, kind_of(file)

    def read(name: str) -> tuple[np.ndarray, np.ndarray]:
        return padded(file[name][first : first + BLOCK_ROWS])

    def require(valid: np.ndarray, values: np.ndarray, message: str) -> None:
        if not valid.all():
            where = tuple(np.argwhere(~valid)[0])
            raise InputError(f"row {first + where[0]} has {message.format(values[where])}")

    (ids, segments, positions, targets, pairs), widths = zip(*map(read, _NEEDED), strict=True)
    alike = (widths[0] == widths[1]) & (widths[2] == widths[3])
    require(alike, alike, "datasets of unequal lengths; make it again")
    columns = np.arange(ids.shape[1])
    if kind == "fixed-length":
        mask = read("input_mask")[0]
        sizes = mask.sum(1, keepdims=True)
        ordered = mask == (columns < sizes)
        require(ordered, mask, "an input_mask that is not ones then zeros; make it again")
    elif kind == "packed":
        sizes, counts = read(_SIZES)
        filled = sizes.sum(1) == widths[0] if _is_ragged(file["input_ids"]) else True
        fits = filled & (sizes.sum(1) <= widths[0]) & (sizes >= 0).all(1) & (counts == widths[4])
        require(fits, fits, f"a {_SIZES} that does not fit its tokens and labels; make it again")
    else:
        sizes = widths[0][:, None]
    lengths = sizes.sum(1)
    real = columns < lengths[:, None]
    used = np.logical_and.accumulate(positions != 0, axis=1)

    def within(values: np.ndarray, stop: int | np.ndarray, counted: np.ndarray) -> np.ndarray:
        return ((values >= 0) & (values < stop)) | ~counted

    past_vocabulary = (
        f"token id {{}}, outside the model's vocab_size of {limits.vocab_size}; "
        "use a config whose vocab_size matches the vocabulary that made the shards"
    )
    require(lengths > 0, lengths, "no tokens; make it again")
    require(
        sizes <= limits.max_length,
        sizes,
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
        require(within(pairs, 2, sizes > 0), pairs, "next-sentence label {}, not 0 or 1")

    labels = np.full(ids.shape, -1, np.int32)
    labels[np.nonzero(used)[0], positions[used]] = targets[used]
    rows = Rows(ids.astype(np.int32), segments.astype(np.int8), lengths, labels, pairs)
    if kind == "packed":
        return Block(unpacked(rows, sizes), (sizes > 0).sum(1))
    return Block(rows._replace(next_sentence_labels=pairs[:, 0]), None)

"""Naming data that is not an HDF5 shard, so that a refusal can say what it is."""

from pathlib import PurePath

_BY_START = {
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"\x93NUMPY": "NumPy",
    b"MMIDIDX": "Megatron indexed",
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"version https://git-lfs": "Git LFS pointer",
}
_BY_SUFFIX = {
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".tfrecord": "TFRecord",
    ".tf_record": "TFRecord",
    ".npy": "NumPy",
    ".npz": "NumPy",
    ".idx": "Megatron indexed",
    ".mds": "MosaicML streaming",
    ".tar": "tar",
    ".gz": "gzip",
    ".jsonl": "JSON Lines",
}
REMEDY = "only HDF5 shards are read, which `codistill prepare` makes from text"


def format_named(name: PurePath) -> str | None:
    """LDDL adds a bin's number after `.parquet`, and TensorFlow a shard's after `.tfrecord`."""
    suffix = name.suffix.lower()
    return next((kind for start, kind in _BY_SUFFIX.items() if suffix.startswith(start)), None)


def format_starting(head: bytes) -> str | None:
    # A TFRecord opens with a 64-bit length and its checksum, and then an Example's first tag.
    if any(head[:4]) and head[4:8] == bytes(4) and head[12:13] == b"\n":
        return "TFRecord"
    return next((kind for start, kind in _BY_START.items() if head.startswith(start)), None)

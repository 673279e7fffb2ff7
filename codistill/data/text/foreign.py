"""Naming data that cannot be read as it was given, so that a refusal can say what it is."""

import re
from pathlib import Path, PurePath

from codistill.storage.urls import Location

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
    ".zst": "zstd",
    ".bz2": "bzip2",
    ".xz": "xz",
    ".jsonl": "JSON Lines",
    ".csv": "CSV",
    ".tsv": "TSV",
}
_BY_NAME = {
    re.compile(r".*\.mds(\.\w+)?"): "MosaicML streaming",
    re.compile(r".*_(document|sentence)\.bin"): "Megatron indexed",
}
REMEDY = "give text and tables as --text, or make shards of them with `codistill prepare`"


def format_named(name: PurePath) -> str | None:
    """LDDL adds a bin's number after `.parquet`, and TensorFlow a shard's after `.tfrecord`."""
    if kind := _whole_name(name):
        return kind
    suffix = name.suffix.lower()
    return next((kind for start, kind in _BY_SUFFIX.items() if suffix.startswith(start)), None)


def format_starting(head: bytes) -> str | None:
    # A TFRecord opens with a 64-bit length and its checksum, and then an Example's first tag.
    if any(head[:4]) and head[4:8] == bytes(4) and head[12:13] == b"\n":
        return "TFRecord"
    return next((kind for start, kind in _BY_START.items() if head.startswith(start)), None)


def trainer_format(path: Location, head: bytes) -> str | None:
    """Name another trainer's data, parts of which would pass for text or JSON."""
    if path.name == "index.json" and b'"shards"' in head and b'"column_encodings"' in head:
        return "MosaicML streaming"
    indexed = isinstance(path, Path) and path.suffix == ".bin" and path.with_suffix(".idx").exists()
    if indexed or head.startswith(b"MMIDIDX"):
        return "Megatron indexed"
    return _whole_name(path)


def _whole_name(path: PurePath | Location) -> str | None:
    return next((kind for name, kind in _BY_NAME.items() if name.fullmatch(path.name)), None)

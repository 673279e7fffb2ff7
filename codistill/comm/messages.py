"""The files that teams leave for each other. Nothing in one is trusted, and nothing is unpickled.

A file is safetensors with two byte tensors: `weights`, and `about`, a JSON object.
"""

import json
import math
import typing
import zlib
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

FORMAT_VERSION = 1
HEADER_ROOM = 1 << 16
"""More than a file needs besides its weights."""

Fields = TypeVar("Fields")


class UnusableError(Exception):
    """A file is not what it should be. The message completes "it cannot be used, because"."""


def pack(about: Any, weights: np.ndarray) -> bytes:
    """`about` is a NamedTuple, and `weights` are bytes."""
    text = to_json(about, crc32=zlib.crc32(weights.data))
    return save({"about": np.frombuffer(text, np.uint8), "weights": weights})


def is_packed(head: bytes) -> bool:
    """Whether a file that starts with these bytes is one of `pack`'s."""
    try:
        header = json.loads(head[8 : 8 + int.from_bytes(head[:8], "little")])
    except (ValueError, RecursionError):
        return False
    return isinstance(header, dict) and header.keys() == {"about", "weights"}


def unpack(kind: type[Fields], content: bytes) -> tuple[Fields, np.ndarray, int]:
    """What `pack` was given, and the checksum of the weights."""
    try:
        tensors = load(content)
        text, weights = tensors["about"].tobytes()[:HEADER_ROOM], tensors["weights"]
        about, checksum = from_json(kind, text), json.loads(text)["crc32"]
    except (SafetensorError, KeyError, TypeError):
        raise UnusableError(_FOREIGN) from None
    if weights.dtype != np.uint8 or weights.ndim != 1 or zlib.crc32(weights.data) != checksum:
        raise UnusableError("it fails its checksum")
    return about, weights, int(checksum)


def to_json(fields: Any, **more: Any) -> bytes:
    return json.dumps({"format": FORMAT_VERSION} | _plain(fields) | more).encode()


def from_json(kind: type[Fields], text: bytes) -> Fields:
    """A NamedTuple, whose fields all have the types that it states."""
    try:
        values = json.loads(text)
        if values["format"] > FORMAT_VERSION:
            raise UnusableError("a newer codistill wrote it")
        return _typed(kind, values)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise UnusableError(_FOREIGN) from None


_FOREIGN = "it is half-written, or is not this run's weights"


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(each) for name, each in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _typed(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(kind, "_fields"):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _typed(hint, value[name]) for name, hint in hints.items()})
    if origin is list:
        return [_typed(arguments[0], each) for each in value]
    if origin is typing.Literal:
        return arguments[arguments.index(value)]
    if kind is float and math.isfinite(value):
        return float(value)
    if type(value) is kind and (kind is str or (kind is int and 0 <= value < 1 << 62)):
        return value
    raise ValueError(value)

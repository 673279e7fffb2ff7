"""What was read from each shard, kept so that a job need not open thousands of shards to start.

It lives in the user's cache, since the data's folder may be read-only. Losing it costs only time.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar

from codistill.data.shards.reader import Shard
from codistill.data.shards.streaming import File, version_of
from codistill.storage.cache import cache_folder
from codistill.storage.urls import is_url

FORMAT_VERSION = 1

Record = TypeVar("Record", bound=tuple)


class ShardIndex(Generic[Record]):
    """A shard is known by its path, its size and the times of its last change."""

    def __init__(
        self, source: str, shards: Sequence[Shard], kind: Callable[..., Record], basis: Any
    ) -> None:
        """`basis` is whatever else the records depend on."""
        self.kind = kind
        place = source if is_url(source) else os.path.abspath(source)
        key = repr((FORMAT_VERSION, place, kind.__name__, basis))
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        self.path = cache_folder() / "row-index" / f"{name}.json"
        stamp = cache(_stamp)  # All of a zip's members share one.
        self.names = [f"{stamp(shard.path)} {shard}" for shard in shards]

    def recall(self) -> list[Record | None]:
        try:
            known = json.loads(self.path.read_bytes())["shards"]
            return [self.kind(*known[name]) if name in known else None for name in self.names]
        except (OSError, ValueError, KeyError, TypeError):
            return [None] * len(self.names)

    def remember(self, records: Sequence[Record]) -> None:
        values = {"format": FORMAT_VERSION, "shards": dict(zip(self.names, records, strict=True))}
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:
                json.dump(values, file)
            os.replace(file.name, self.path)  # Several jobs may do this at once.


def _stamp(path: File) -> str:
    try:
        return version_of(path)
    except OSError:  # Opening it will say why.
        return ""

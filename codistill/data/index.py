"""Each shard's summary, remembered so that a job need not open thousands of shards to start.

It lives in the user's cache, since the data's folder may be read-only. Losing it costs only time.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from codistill.data.hdf5 import Limits
from codistill.data.shards import Shard, Summary
from codistill.data.streaming import File, version_of
from codistill.utils.cache import cache_folder
from codistill.utils.urls import is_url

FORMAT_VERSION = 1


class RowIndex:
    """A shard is known by its path, size and time of change. Its checks depend on the limits."""

    def __init__(self, source: str, shards: Sequence[Shard], limits: Limits) -> None:
        tokenizer = limits.vocabulary and limits.vocabulary.fingerprint
        place = source if is_url(source) else os.path.abspath(source)
        key = repr((FORMAT_VERSION, place, limits[:3], tokenizer))
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        self.path = cache_folder() / "row-index" / f"{name}.json"
        stamp = cache(_stamp)  # All of a zip's members share one.
        self.names = [f"{stamp(shard.path)} {shard}" for shard in shards]

    def recall(self) -> list[Summary | None]:
        try:
            known = json.loads(self.path.read_bytes())["shards"]
            return [Summary(*known[name]) if name in known else None for name in self.names]
        except (OSError, ValueError, KeyError, TypeError):
            return [None] * len(self.names)

    def remember(self, summaries: Sequence[Summary]) -> None:
        values = {"format": FORMAT_VERSION, "shards": dict(zip(self.names, summaries, strict=True))}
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

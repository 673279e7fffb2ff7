"""All that a task needs to know, in whichever process it runs."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from codistill.data.prepare.chunks import Chunk
from codistill.data.prepare.config import PrepareConfig
from codistill.data.prepare.folder import Folder
from codistill.data.prepare.plan import CHUNK_BITS, Plan, documents_in
from codistill.data.prepare.similar import HeldOut
from codistill.data.prepare.split import passages
from codistill.data.prepare.spool import Passage
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.data.tokenizer.words import WordCache

_CHUNKS_IN_PAIRS = 16


@dataclass(frozen=True)
class Job:
    config: PrepareConfig
    chunks: list[Chunk]
    plan: Plan
    given: Vocabulary | None
    pairs: bool
    folder: Folder

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker builds its own caches."""
        return Job, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def tasks(self) -> list[range]:
        """The chunks of each. A run reads pairs shard by shard, so theirs must mix the text."""
        count = -(-len(self.chunks) // _CHUNKS_IN_PAIRS) if self.pairs else len(self.chunks)
        return [range(task, len(self.chunks), count) for task in range(count)]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = self.given or self.plan.trained
        assert vocabulary
        return vocabulary

    @cached_property
    def words(self) -> WordCache:
        return WordCache(self.vocabulary)

    @cached_property
    def held_out(self) -> HeldOut:
        return HeldOut(self.plan.held_out)

    def text(self, chunk: int) -> Iterator[Passage]:
        documents = documents_in(self.chunks[chunk], self.config)
        return passages(documents, self.plan.measured, chunk << CHUNK_BITS)

    def training_text(self, removed: dict[int, set[int]]) -> Iterator[Passage]:
        """That of these chunks, without the units that are held out or are `removed` from each."""
        held_out = {passage.unit for passage in self.plan.held_out}
        for chunk, units in removed.items():
            for passage in self.text(chunk):
                if passage.unit not in held_out and passage.unit not in units:
                    yield passage

"""What all tasks must agree on: the held-out text and the vocabulary. Both come from a sample."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from codistill.data.prepare.chunks import Chunk
from codistill.data.prepare.config import PrepareConfig
from codistill.data.prepare.split import MAX_HELD_OUT_BYTES, hold_out, measure, passages, with_lots
from codistill.data.prepare.spool import Passage, read_spool, write_spool
from codistill.data.prepare.workers import Progress
from codistill.data.text.documents import Document, read_documents
from codistill.data.text.parts import WHOLE
from codistill.data.text.records import Format
from codistill.data.tokenizer.coverage import Unknown, check_coverage, lacks_spaces, needs_accents
from codistill.data.tokenizer.finding import has_vocabulary
from codistill.data.tokenizer.training import Sentences, train_bpe, train_wordpiece
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError, logger
from codistill.storage.files import Encoding

SAMPLE_BYTES, SAMPLE_CHUNKS = 128 << 20, 64
COVERAGE_BYTES = 128 << 10
CHUNK_BITS = 40
"""A passage's number is that of its chunk, and then this many bits."""

MAX_DEFAULT_VOCAB_SIZE = 32768
_SMALLEST_DEFAULT_VOCAB_SIZE = 512


class Plan(NamedTuple):
    measured: int
    """What `split.measure` gives."""
    held_out: list[Passage]
    unknown: Unknown
    trained: Vocabulary | None
    writes_vocabulary: bool
    """False if the one that was given lies in the output folder."""

    def as_json(self) -> dict[str, Any]:
        new = self.trained and [getattr(self.trained, each.name) for each in fields(Vocabulary)]
        return self._asdict() | {"trained": new}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        new = stored["trained"] and Vocabulary(tuple(stored["trained"][0]), *stored["trained"][1:])
        held_out = [Passage(*each) for each in stored["held_out"]]
        unknown = Unknown(*stored["unknown"])
        return cls(stored["measured"], held_out, unknown, new, stored["writes_vocabulary"])


def documents_in(chunk: Chunk, config: PrepareConfig, note: bool = False) -> Iterator[Document]:
    encoding = Encoding(config.encoding, config.encoding_errors)
    for place, part in chunk.parts:
        document = None
        for document in read_documents(place, config.text_layout, config.text_key, encoding, part):
            yield document
        if note and document is None and part == WHOLE:
            logger.warning(f"{place} has no text")


def make_plan(
    config: PrepareConfig,
    chunks: Sequence[Chunk],
    given: Vocabulary | None,
    pairs: bool,
    max_vocab_size: int,
    spool: Path,
) -> Plan:
    measured = measure(each for chunk in chunks for each in documents_in(chunk, config))
    sample = _Sample(config, chunks, measured)
    index = write_spool(with_lots(sample), spool, config.seed)
    text = ", ".join(map(str, config.text))
    if pairs and len(index) < 2:
        raise InputError(
            f"too little text in {text}: sentence pairs need two documents, or a longer one"
        )
    if sample.whole:
        _note_unused(config, text, sample.formats, pairs)
    test, training = hold_out(index, config.test_fraction)
    text_bytes = int(training["size"].sum())
    if not sample.whole:
        text_bytes = max(text_bytes, sum(chunk.size for chunk in chunks))
    if config.test_fraction * text_bytes > 2 * MAX_HELD_OUT_BYTES:
        config.note_unused("no more than 2 MB is held out", "test_fraction")

    def texts() -> Iterator[str]:
        with Progress("training the vocabulary", int(training["size"].sum())) as progress:
            for passage in read_spool(spool, training):
                progress.advance(len(passage.text))
                yield passage.text

    few = [passage.text for passage in read_spool(spool, _first(training, COVERAGE_BYTES))]
    vocabulary = given or _train_vocabulary(texts, few, text_bytes, config, max_vocab_size)
    unknown = check_coverage(vocabulary, few)
    there = given and isinstance(config.output_dir, Path) and has_vocabulary(config.output_dir)
    held_out = list(read_spool(spool, test))
    return Plan(measured, held_out, unknown, None if given else vocabulary, not there)


class _Sample:
    """All of a small corpus, or else the starts of chunks from all over it."""

    def __init__(self, config: PrepareConfig, chunks: Sequence[Chunk], measured: int) -> None:
        self.config, self.chunks, self.measured = config, chunks, measured
        self.whole = len(chunks) <= SAMPLE_CHUNKS
        self.formats: set[Format | None] = set()

    def __iter__(self) -> Iterator[Passage]:
        count = min(len(self.chunks), SAMPLE_CHUNKS)
        chosen = [n * len(self.chunks) // count for n in range(count)]
        total = sum(self.chunks[number].size for number in chosen)
        with Progress("sampling", min(total, SAMPLE_BYTES)) as progress:
            for number in chosen:
                left = SAMPLE_BYTES * self.chunks[number].size // total
                for each in passages(self._documents(number), self.measured, number << CHUNK_BITS):
                    if left < 0 and each.unit == each.number:
                        self.whole = False
                        break
                    left -= (size := len(each.text.encode()))
                    progress.advance(size)
                    yield each

    def _documents(self, number: int) -> Iterator[Document]:
        for document in documents_in(self.chunks[number], self.config, note=True):
            self.formats.add(document.format)
            yield document


def _note_unused(
    config: PrepareConfig, text: str, formats: set[Format | None], pairs: bool
) -> None:
    if formats == {None}:
        config.note_unused(f"{text} is read as plain text, which has no columns", "text_key")
    if formats and None not in formats and not pairs:
        config.note_unused("token shards keep a record's lines as they are", "text_layout")
    if formats and all(each and each.magic for each in formats):
        config.note_unused("Parquet and Arrow are always UTF-8", "encoding", "encoding_errors")


def _first(entries: np.ndarray, size: int) -> np.ndarray:
    return entries[: np.searchsorted(entries["size"].cumsum(), size) + 1]


def default_vocab_size(text_bytes: int) -> int:
    """The size doubles with each eightfold of text: 2,048 at 256 kB, and 32,768 at 1 GB.

    Longer pieces make rows hold more text, but a model learns a piece only if it sees it often.
    """
    size = _SMALLEST_DEFAULT_VOCAB_SIZE
    while size < MAX_DEFAULT_VOCAB_SIZE and text_bytes >= (2 * size // 32) ** 3:
        size *= 2
    return size


def _train_vocabulary(
    texts: Sentences, sample: list[str], text_bytes: int, config: PrepareConfig, max_size: int
) -> Vocabulary:
    size, kind = config.vocab_size, config.tokenizer_type
    if kind is None:
        holds_bytes = (size or max_size) >= _SMALLEST_DEFAULT_VOCAB_SIZE
        kind = "bpe" if holds_bytes and lacks_spaces(sample) else "wordpiece"
    if size is None:
        size = default_vocab_size(text_bytes)
        if kind == "wordpiece":
            # A character that is left out becomes [UNK], and Chinese has thousands. Each takes up
            # to two pieces, and the alphabet may fill two thirds of a vocabulary.
            characters: set[str] = set()
            for text in texts():
                characters.update(text)
            size = max(size, 3 * len(characters))
        size = min(size, max_size, MAX_DEFAULT_VOCAB_SIZE)
    if kind == "bpe":
        vocabulary = train_bpe(texts, size, bool(config.do_lower_case))
    else:
        strip = False if config.do_lower_case is None and needs_accents(sample) else None
        vocabulary = train_wordpiece(texts, size, config.do_lower_case is not False, strip)
    if config.vocab_size and len(vocabulary) < size:
        logger.warning(f"the text has only {len(vocabulary)} pieces, not --vocab_size {size}")
    return vocabulary

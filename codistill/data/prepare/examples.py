"""The work of `prepare` for sentence pairs: passages to tokens to masked rows on disk."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from random import Random

import numpy as np

from codistill.data.masking import Masker
from codistill.data.prepare.config import PrepareConfig
from codistill.data.prepare.job import Job
from codistill.data.prepare.pairs import Pair, Span, make_pairs
from codistill.data.prepare.spool import Passage, partition, read_spool, write_spool
from codistill.data.prepare.workers import Progress, Workers
from codistill.data.rows import Rows
from codistill.data.seeds import derive_seed
from codistill.data.shards.hdf5 import append_rows
from codistill.data.text.documents import sentences_of
from codistill.data.tokenizer.vocabulary import Vocabulary

PIECE_BYTES = 1 << 20
"""Text in memory at a time. Random second segments come from within a piece."""
MAX_GROUPS = 256
"""Past this, more text does not mean more files."""

_masker = lru_cache(1)(Masker.from_vocabulary)


def write_training(
    job: Job, task: int, text: Iterable[Passage], folder: Path, workers: Workers, progress: Progress
) -> tuple[int, set[int]]:
    """Shuffle a task's text into shards. Return their rows, and the held-out items that recur."""
    index = write_spool(text, spool := folder / ".passages", job.config.seed)
    tasks, total = len(job.tasks), int(index["size"].sum())
    groups = partition(index, max(PIECE_BYTES, -(-total * tasks // MAX_GROUPS)))
    work = [(spool, number * tasks + task, group) for number, group in enumerate(groups)]
    rows, copied = 0, set[int]()
    for group, (count, found) in zip(groups, workers.map(_write_group, work), strict=True):
        rows, copied = rows + count, copied | found
        progress.advance(int(group["size"].sum()))
    return rows, copied


def write_held_out(job: Job, passages: Iterable[Passage], folder: Path) -> int:
    return _write(job, _tokenise(job, passages), folder, "test_0")


def _write_group(job: Job, work: tuple[Path, int, np.ndarray]) -> tuple[int, set[int]]:
    """Write a shard for each copy of these passages, so that copies are met far apart."""
    (spool, group, entries), copies = work, job.config.dupe_factor
    rows, copied = 0, set[int]()
    for number, piece in enumerate(partition(entries, PIECE_BYTES)):
        passages = list(read_spool(spool, piece))
        copied |= job.held_out.copied_in(passages)
        spans = _tokenise(job, passages)
        for copy in range(copies):
            rows += _write(job, spans, spool.parent, f"training_{group * copies + copy}", number)
    return rows, copied


def _tokenise(job: Job, passages: Iterable[Passage]) -> list[Span]:
    spans = []
    space = "" if job.vocabulary.is_wordpiece else " "  # A sentence follows another.
    room = job.config.max_seq_length - 3  # for [CLS] and two [SEP]
    for passage in passages:
        texts = [space + each for each in sentences_of(passage.text, passage.layout)]
        if sentences := list(_cut(filter(None, job.words.encode(texts)), room)):
            spans.append(Span(sentences, passage.document, passage.number, passage.number + 1))
    return spans


def _write(job: Job, spans: Sequence[Span], folder: Path, name: str, piece: int = 0) -> int:
    """Add pairs made from `spans` to the shard called `name`, and return how many."""
    config, vocabulary = job.config, job.vocabulary
    rng = Random(seed := derive_seed(config.seed, name, piece))
    if pairs := list(make_pairs(spans, config.max_seq_length - 3, config.short_seq_prob, rng)):
        rng.shuffle(pairs)
        rows, slots = _rows(pairs, vocabulary, config), config.predictions_per_seq
        counts = np.clip(np.rint(rows.lengths * config.masked_lm_prob), 1, slots).astype(int)
        masked = _masker(vocabulary, config.whole_word_masking).mask(rows, counts, seed)
        append_rows(folder / f"corpus_{name}.hdf5", masked, slots, vocabulary.fingerprint)
    return len(pairs)


def _rows(pairs: Sequence[Pair], vocabulary: Vocabulary, config: PrepareConfig) -> Rows:
    cls, sep = (array("i", [vocabulary.special_ids[role]]) for role in ("cls", "sep"))
    tokens = np.zeros((len(pairs), config.max_seq_length), np.int32)
    turns = np.array([len(pair.first) + 2 for pair in pairs])
    lengths = turns + [len(pair.second) + 1 for pair in pairs]
    flat = b"".join(part for pair in pairs for part in (cls, pair.first, sep, pair.second, sep))
    columns = np.arange(tokens.shape[1])
    tokens[real := columns < lengths[:, None]] = np.frombuffer(flat, np.intc)
    segments = (real & (columns >= turns[:, None])).astype(np.int8)
    is_random = np.array([pair.is_random for pair in pairs])
    return Rows(tokens, segments, lengths, np.full_like(tokens, -1), is_random)


def _cut(sentences: Iterable[array], room: int) -> Iterator[array]:
    """Cut up any sentence that would not fit in a row, rather than lose most of it."""
    for sentence in sentences:
        if len(sentence) < room:
            yield sentence
        else:
            step = room // 2
            yield from (sentence[start : start + step] for start in range(0, len(sentence), step))

"""The work of `prepare` for sentence pairs: passages to tokens to masked rows on disk."""

import gc
import multiprocessing
import os
import signal
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from random import Random

import numpy as np
from tqdm import tqdm

from codistill.data.masking import Masker
from codistill.data.prepare.config import PrepareConfig
from codistill.data.prepare.pairs import Pair, Span, make_pairs
from codistill.data.prepare.spool import partition, read_spool
from codistill.data.rows import Rows
from codistill.data.seeds import derive_seed
from codistill.data.shards.hdf5 import append_rows
from codistill.data.text.documents import sentences_of
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.data.tokenizer.words import WordCache
from codistill.distributed.host import available_cores, end_with_parent, reuse_freed_memory
from codistill.errors import InputError

PIECE_BYTES = 1 << 20
"""Text in memory at a time. Random second segments come from within a piece."""
MAX_GROUPS = 256
"""Past this, more text does not mean more files."""

# Shorter sentences, such as "Yes.", recur by chance and do not count as text in common.
_DISTINCT_TOKENS = 4

# A maker is sent to a worker anew with each task. These last as long as the worker does.
_word_cache = lru_cache(1)(WordCache)
_masker = lru_cache(1)(Masker.from_vocabulary)


def write_pairs(
    spool: Path,
    training: np.ndarray,
    test: np.ndarray,
    vocabulary: Vocabulary,
    config: PrepareConfig,
) -> tuple[int, int]:
    """Write shards beside the spool, and return how many rows each split has."""
    maker = ShardMaker(config, vocabulary, spool)
    test_spans = maker.tokenise(test)
    training_rows, shared = _write_training(maker, training, fingerprints(test_spans))
    if not training_rows:
        raise InputError(f"no sentence pairs could be made from {config.text[0]}; add text")
    return training_rows, maker.write(list(without(test_spans, shared)), "test_0")


def fingerprints(spans: Sequence[Span]) -> set[int]:
    return {
        hash(tuple(sentence))
        for span in spans
        for sentence in span.sentences
        if len(sentence) >= _DISTINCT_TOKENS
    }


def without(spans: Sequence[Span], banned: set[int]) -> Iterator[Span]:
    """Cut out the sentences with these fingerprints, splitting their spans."""
    for span in spans:
        for drop, run in groupby(span.sentences, lambda ids: hash(tuple(ids)) in banned):
            if not drop:
                yield span._replace(sentences=list(run))


@dataclass(frozen=True)
class ShardMaker:
    config: PrepareConfig
    vocabulary: Vocabulary
    spool: Path

    def tokenise(self, entries: np.ndarray) -> list[Span]:
        spans, words = [], _word_cache(self.vocabulary)
        for passage in read_spool(self.spool, entries):
            encoded = words.encode(sentences_of(passage.text, passage.layout))
            if sentences := list(filter(None, encoded)):
                spans.append(Span(sentences, passage.document, passage.start, passage.stop))
        return spans

    def write_training(
        self, group: int, entries: np.ndarray, held_out: np.ndarray
    ) -> tuple[int, set[int]]:
        """Write a shard for each copy of these passages, so that copies are met far apart.

        Returns the number of rows, and which of the `held_out` fingerprints turned up.
        """
        rows, shared = 0, set[int]()
        copies = self.config.dupe_factor
        for number, piece in enumerate(partition(entries, PIECE_BYTES)):
            spans = self.tokenise(piece)
            shared.update(np.intersect1d(held_out, np.fromiter(fingerprints(spans), int)).tolist())
            for copy in range(copies):
                rows += self.write(spans, f"training_{group * copies + copy}", number)
        return rows, shared

    def write(self, spans: Sequence[Span], name: str, piece: int = 0) -> int:
        """Add pairs made from `spans` to the shard called `name`, and return how many."""
        config = self.config
        seed = derive_seed(config.seed, name, piece)
        rng = Random(seed)
        room = config.max_seq_length - 3  # for [CLS] and two [SEP]
        spans = [span._replace(sentences=list(_cut(span.sentences, room))) for span in spans]
        pairs = list(make_pairs(spans, room, config.short_seq_prob, rng))
        if pairs:
            rng.shuffle(pairs)
            rows = self._rows(pairs)
            slots = config.predictions_per_seq
            counts = np.clip(np.rint(rows.lengths * config.masked_lm_prob), 1, slots).astype(int)
            masker = _masker(self.vocabulary, config.whole_word_masking)
            path = self.spool.with_name(f"corpus_{name}.hdf5")
            append_rows(path, masker.mask(rows, counts, seed), slots, self.vocabulary.fingerprint)
        return len(pairs)

    def _rows(self, pairs: Sequence[Pair]) -> Rows:
        cls, sep = (array("i", [self.vocabulary.special_ids[role]]) for role in ("cls", "sep"))
        tokens = np.zeros((len(pairs), self.config.max_seq_length), np.int32)
        turns = np.array([len(pair.first) + 2 for pair in pairs])
        lengths = turns + [len(pair.second) + 1 for pair in pairs]
        flat = b"".join(part for pair in pairs for part in (cls, pair.first, sep, pair.second, sep))
        columns = np.arange(tokens.shape[1])
        tokens[real := columns < lengths[:, None]] = np.frombuffer(flat, np.intc)
        segments = (real & (columns >= turns[:, None])).astype(np.int8)
        is_random = np.array([pair.is_random for pair in pairs])
        return Rows(tokens, segments, lengths, np.full_like(tokens, -1), is_random)


def _cut(sentences: list[array], room: int) -> Iterator[array]:
    """Cut up any sentence that would not fit in a row, rather than lose most of it."""
    for sentence in sentences:
        if len(sentence) < room:
            yield sentence
        else:
            step = room // 2
            yield from (sentence[start : start + step] for start in range(0, len(sentence), step))


def _write_training(
    maker: ShardMaker, training: np.ndarray, held_out: set[int]
) -> tuple[int, set[int]]:
    total = int(training["size"].sum())
    groups = partition(training, max(PIECE_BYTES, -(-total // MAX_GROUPS)))
    workers = min(len(groups), maker.config.num_workers or available_cores())
    work = partial(maker.write_training, held_out=np.fromiter(held_out, int))
    rows, shared = 0, set[int]()
    spawn = multiprocessing.get_context("spawn")  # The tokenizer's threads do not survive a fork.
    pool = ProcessPoolExecutor(workers, spawn, initializer=_start_worker)
    try:
        results = (pool.map if workers > 1 else map)(work, range(len(groups)), groups)
        for count, seen in tqdm(results, "shards", len(groups), disable=None):
            rows += count
            shared |= seen
    except BaseException:
        for worker in pool._processes.values():  # Otherwise each would finish its group first.
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    return rows, shared


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.set_threshold(1 << 20)  # It would search millions of lists of tokens, and find no cycle.
    reuse_freed_memory()

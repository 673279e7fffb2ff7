"""Raw text to a vocabulary and shards."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from codistill.data.config import PrepareConfig
from codistill.data.examples import PIECE_BYTES, ShardMaker, fingerprints, without
from codistill.data.spool import PASSAGE_CHARACTERS, partition, read_spool, write_spool
from codistill.data.text import find_text_files, read_sentences
from codistill.data.vocabulary import VOCABULARY_FILES, Vocabulary
from codistill.utils.errors import InputError, logger
from codistill.utils.host import (
    available_cores,
    end_with_parent,
    exit_on_signal,
    reuse_freed_memory,
)
from codistill.utils.storage import staged

# Past these sizes, more text means neither more memory nor more files.
MAX_HELD_OUT_BYTES = 2 << 20
MAX_VOCABULARY_BYTES = 128 << 20
MAX_GROUPS = 256


class Prepared(NamedTuple):
    vocab_size: int
    training_rows: int
    test_rows: int


def prepare(config: PrepareConfig) -> Prepared:
    """Work in a scratch folder, and move the results into place only when all are made."""
    output, lowercase = config.output_dir, config.do_lower_case
    given = Vocabulary.read(config.vocab_file, lowercase) if config.vocab_file else None
    if given and config.vocab_size not in (None, len(given)):
        logger.warning(f"using the {len(given)} tokens of --vocab_file, not --vocab_size")
    files = find_text_files(config.text, exclude=output)
    with exit_on_signal(), staged(output) as scratch:
        _check_unused(output, given)
        spool = scratch / ".passages"
        index = write_spool(_all_sentences(files, config), spool, config.seed)
        if len(index) < 2:
            raise InputError(
                f"too little text in {', '.join(map(str, config.text))}: sentence pairs need two "
                f"documents, or one of over {PASSAGE_CHARACTERS:,} characters"
            )
        test, training = _hold_out(index, config.test_fraction)
        vocabulary = given or _train_vocabulary(spool, training, config)
        maker = ShardMaker(config, vocabulary, spool)

        test_spans = maker.tokenise(test)
        training_rows, shared = _write_training(maker, training, fingerprints(test_spans))
        if not training_rows:
            raise InputError(f"no sentence pairs could be made from {config.text[0]}; add text")
        test_rows = maker.write(list(without(test_spans, shared)), "test_0")
        if config.test_fraction and not test_rows:
            logger.warning(
                "nothing is held out: the text is too short, or all of it recurs in training"
            )

        if not (output / "vocab.txt").exists():  # If it does, it is the one that was given.
            vocabulary.write(scratch)
    return Prepared(len(vocabulary), training_rows, test_rows)


def _check_unused(output: Path, given: Vocabulary | None) -> None:
    vocab = output / "vocab.txt"
    used = list(output.glob("*.hdf5"))
    if not (vocab.exists() and Vocabulary.read(vocab) == given):
        used += [output / name for name in VOCABULARY_FILES if (output / name).exists()]
    if used:
        raise InputError(f"{used[0]} already exists; choose another --output_dir, or remove it")


def _all_sentences(files: list[Path], config: PrepareConfig) -> Iterator[str | None]:
    how = config.text_layout, config.text_key, config.encoding
    with tqdm(desc="reading", unit="B", unit_scale=True, disable=None) as progress:
        for file in files:
            empty = True
            for sentence in read_sentences(file, *how):
                if sentence:
                    progress.update(len(sentence))
                    empty = False
                yield sentence
            if empty:
                logger.warning(f"{file} has no text")


def _hold_out(index: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Split the shuffled index. Either side needs two passages to make random pairs."""
    sizes = index["size"].cumsum()
    count = max(2, int(np.searchsorted(sizes, min(fraction * sizes[-1], MAX_HELD_OUT_BYTES))))
    # Identical passages have one key, and must stay on one side.
    count = int(np.searchsorted(index["key"], index["key"][count - 1], side="right"))
    if not fraction or 2 * count > len(index):
        count = 0
    return index[:count], index[count:]


def _train_vocabulary(spool: Path, training: np.ndarray, config: PrepareConfig) -> Vocabulary:
    assert config.vocab_size is not None
    sample = training[: np.searchsorted(training["size"].cumsum(), MAX_VOCABULARY_BYTES) + 1]

    def texts() -> Iterator[str]:
        passages = read_spool(spool, sample)
        for passage in tqdm(passages, "vocabulary", len(sample), leave=False, disable=None):
            yield " ".join(passage.sentences)

    vocabulary = Vocabulary.train(texts, config.vocab_size, config.do_lower_case is not False)
    if len(vocabulary) < config.vocab_size:
        logger.warning(
            f"the text has only {len(vocabulary)} pieces, not --vocab_size {config.vocab_size}"
        )
    return vocabulary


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

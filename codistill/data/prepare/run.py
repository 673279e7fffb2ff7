"""Raw text to a vocabulary and shards."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from codistill.data.prepare.config import PAIR_OPTIONS, PrepareConfig
from codistill.data.prepare.examples import write_pairs
from codistill.data.prepare.split import MAX_HELD_OUT_BYTES, excerpts, hold_out
from codistill.data.prepare.spool import Excerpt, read_spool, write_spool
from codistill.data.prepare.tokenize import write_tokens
from codistill.data.shards.tokens import SUFFIX
from codistill.data.text.documents import Document, find_text_files, read_documents
from codistill.data.tokenizer.coverage import Unknown, check_coverage, lacks_spaces, needs_accents
from codistill.data.tokenizer.finding import find_vocabulary, has_vocabulary, open_vocabulary
from codistill.data.tokenizer.training import train_bpe, train_wordpiece
from codistill.data.tokenizer.vocabulary import VOCABULARY_FILES, Vocabulary
from codistill.distributed.host import exit_on_signal
from codistill.errors import InputError, logger
from codistill.storage.cache import cache_folder
from codistill.storage.files import Encoding
from codistill.storage.outputs import output_folder

# Past these sizes, more text does not mean more memory.
MAX_VOCABULARY_BYTES = 128 << 20
COVERAGE_BYTES = 128 << 10

MAX_DEFAULT_VOCAB_SIZE = 32768
_SMALLEST_DEFAULT_VOCAB_SIZE = 512


class Prepared(NamedTuple):
    vocab_size: int
    unit: str
    training: int
    held_out: int
    """These two count rows of sentence pairs, or tokens."""
    unknown: Unknown

    def __str__(self) -> str:
        return (
            f"{self.training:,} training {self.unit}, {self.held_out:,} held-out {self.unit}, "
            f"a vocabulary of {self.vocab_size:,}; in a sample, {self.unknown.tokens:.2%} of the "
            f"tokens are unknown, and they cover {self.unknown.characters:.2%} of the text"
        )


def prepare(
    config: PrepareConfig,
    given: Vocabulary | None = None,
    files: list[Path] | None = None,
    max_vocab_size: int = MAX_DEFAULT_VOCAB_SIZE,
) -> Prepared:
    """Work in a scratch folder, and move the results into place only when all are made.

    A caller that has opened the tokenizer, or listed the text's `files`, may pass them.
    `max_vocab_size` limits the size that is chosen when the config has no `vocab_size`.
    """
    source = config.tokenizer or config.vocab_file
    given = given or (open_vocabulary(source, config.do_lower_case) if source else None)
    pairs = _makes_pairs(config, given)
    _note_unused(config, given, pairs)
    if config.num_workers:  # The tokenizers library reads this when it first works in parallel.
        os.environ["RAYON_NUM_THREADS"] = str(config.num_workers)
    local = config.output_dir if isinstance(config.output_dir, Path) else cache_folder()
    files = files or find_text_files(config.text, local, config.encoding)
    with exit_on_signal(), output_folder(config.output_dir, shared=True) as scratch:
        output = config.output_dir if isinstance(config.output_dir, Path) else scratch
        _check_unused(output, given)
        spool = scratch / ".passages"
        index = write_spool(_counted(excerpts(_read(files, config, pairs))), spool, config.seed)
        if pairs and len(index) < 2:
            raise InputError(
                f"too little text in {', '.join(map(str, config.text))}: sentence pairs need two "
                "documents, or a longer one"
            )
        test, training = hold_out(index, config.test_fraction)
        if config.test_fraction * index["size"].sum() > 2 * MAX_HELD_OUT_BYTES:
            config.note_unused("no more than 2 MB is held out", "test_fraction")
        sample = [passage.text for passage in read_spool(spool, _first(training, COVERAGE_BYTES))]
        vocabulary = given or _train_vocabulary(spool, training, sample, config, max_vocab_size)
        unknown = check_coverage(vocabulary, sample)
        write = write_pairs if pairs else write_tokens
        sizes = write(spool, training, test, vocabulary, config)
        if config.test_fraction and not sizes[1]:
            logger.warning(
                "nothing is held out: the text is too short, or all of it recurs in training"
            )
        if not has_vocabulary(output):  # If it has, that is the one that was given.
            vocabulary.write(scratch)
    return Prepared(len(vocabulary), "rows" if pairs else "tokens", *sizes, unknown)


def _makes_pairs(config: PrepareConfig, given: Vocabulary | None) -> bool:
    """Tokens suit most runs. Pairs are for a command that asks for BERT's data."""
    if config.shard_format:
        return config.shard_format == "pairs"
    if not given:
        asked = config.vocab_size or config.origins.keys() & PAIR_OPTIONS
        return bool(asked) and config.tokenizer_type != "bpe"
    # More text for a folder of shards must be of their kind.
    folder = Path(config.tokenizer) if config.tokenizer else None
    beside_tokens = folder and any(folder.glob(f"*{SUFFIX}"))
    return given.is_wordpiece and (bool(config.origins.keys() & PAIR_OPTIONS) or not beside_tokens)


def _note_unused(config: PrepareConfig, given: Vocabulary | None, pairs: bool) -> None:
    if not pairs:
        reason = "these are token shards; for sentence pairs, give --shard_format pairs"
        config.note_unused(reason, *PAIR_OPTIONS)
    if given:
        reason = f"{'--tokenizer' if config.tokenizer else '--vocab_file'} gives the tokenizer"
        if config.vocab_size != len(given):
            config.note_unused(f"{reason}, with {len(given)} tokens", "vocab_size")
        if (config.tokenizer_type == "wordpiece") != given.is_wordpiece:
            config.note_unused(reason, "tokenizer_type")


def _check_unused(output: Path, given: Vocabulary | None) -> None:
    used = [*output.glob("*.hdf5"), *output.glob(f"*{SUFFIX}")]
    found = find_vocabulary(output) if given else None
    alike = [each and (each.fingerprint, each.lowercase) for each in (found, given)]
    if not found or alike[0] != alike[1]:
        used += [output / name for name in VOCABULARY_FILES if (output / name).exists()]
    if used:
        raise InputError(f"{used[0]} already exists; choose another --output_dir, or remove it")


def _read(files: list[Path], config: PrepareConfig, pairs: bool) -> Iterator[Document]:
    encoding, formats = Encoding(config.encoding, config.encoding_errors), set()
    for file in files:
        document = None
        for document in read_documents(file, config.text_layout, config.text_key, encoding):
            yield document
        if document is None:
            logger.warning(f"{file} has no text")
        else:
            formats.add(document.format)
    text = ", ".join(map(str, config.text))
    if formats == {None}:
        config.note_unused(f"{text} is read as plain text, which has no columns", "text_key")
    if formats and None not in formats and not pairs:
        config.note_unused("token shards keep a record's lines as they are", "text_layout")
    if formats and all(each and each.magic for each in formats):
        config.note_unused("Parquet and Arrow are always UTF-8", "encoding", "encoding_errors")


def _counted(text: Iterator[Excerpt]) -> Iterator[Excerpt]:
    with tqdm(desc="reading", unit="B", unit_scale=True, disable=None) as progress:
        for excerpt in text:
            progress.update(len(excerpt.text))
            yield excerpt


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
    spool: Path, training: np.ndarray, sample: list[str], config: PrepareConfig, max_size: int
) -> Vocabulary:
    entries = _first(training, MAX_VOCABULARY_BYTES)

    def texts() -> Iterator[str]:
        passages = read_spool(spool, entries)
        for passage in tqdm(passages, "vocabulary", len(entries), leave=False, disable=None):
            yield passage.text

    size, kind = config.vocab_size, config.tokenizer_type
    if kind is None:
        holds_bytes = (size or max_size) >= _SMALLEST_DEFAULT_VOCAB_SIZE
        kind = "bpe" if holds_bytes and lacks_spaces(sample) else "wordpiece"
    if size is None:
        size = default_vocab_size(int(training["size"].sum()))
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

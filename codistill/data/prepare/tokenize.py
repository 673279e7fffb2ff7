"""The work of `prepare` for token shards: passages to tokens."""

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from codistill.data.prepare.job import Job
from codistill.data.prepare.split import batched
from codistill.data.prepare.spool import Passage
from codistill.data.prepare.workers import Progress, Workers
from codistill.data.shards.tokens import SUFFIX, Header, write_shard
from codistill.storage.local import remove_scratch

Encoded = list[tuple[int, int, array]]
"""The document, the number and the tokens of some passages."""


def write_training(
    job: Job, task: int, text: Iterable[Passage], folder: Path, workers: Workers, progress: Progress
) -> tuple[int, set[int]]:
    """Write a task's text in its order. Return its tokens, and the held-out items that recur."""
    copied: set[int] = set()

    def batches() -> Iterator[Encoded]:
        for encoded, found, size in workers.map(_encode_and_check, batched(text)):
            copied.update(found)
            progress.advance(size)
            yield encoded

    return _write(job, batches(), folder / f"corpus_training_{task}{SUFFIX}"), copied


def write_held_out(job: Job, passages: list[Passage], folder: Path) -> int:
    """They are shuffled, so that the shard's start is a sample."""
    return _write(job, [_encode(job, passages)], folder / f"corpus_test_0{SUFFIX}")


def _encode(job: Job, batch: list[Passage]) -> Encoded:
    encoded = zip(batch, job.words.encode([passage.text for passage in batch]), strict=True)
    return [(passage.document, passage.number, tokens) for passage, tokens in encoded if tokens]


def _encode_and_check(job: Job, batch: list[Passage]) -> tuple[Encoded, set[int], int]:
    size = sum(len(passage.text) for passage in batch)
    return _encode(job, batch), job.held_out.copied_in(batch), size


def _write(job: Job, batches: Iterable[Encoded], path: Path) -> int:
    config, ids = job.config, job.vocabulary.special_ids
    header = Header(
        tokenizer=job.vocabulary.fingerprint,
        dtype="<u2" if len(job.vocabulary) <= 1 << 16 else "<u4",
        cls_id=ids["cls"],
        sep_id=ids["sep"],
        max_seq_length=config.max_seq_length,
        masked_lm_prob=config.masked_lm_prob,
        whole_word_masking=config.whole_word_masking,
    )
    if not (tokens := write_shard(path, header, _stream(batches, ids)).tokens):
        remove_scratch(path)
    return tokens


def _stream(batches: Iterable[Encoded], special: dict[str, int]) -> Iterator[np.ndarray]:
    cls, sep, end = special["cls"], special["sep"], None
    for batch in batches:
        stream = array("i")
        for document, number, ids in batch:
            if end != (document, number):
                stream.extend([~sep, ~cls] if end else [~cls])
            stream.extend(ids)
            end = document, number + 1
        tokens = np.frombuffer(stream, np.intc)
        # Unigram finds these among its pieces, in text that spells them. Ours are negative so far.
        tokens[np.isin(tokens, [cls, sep, special["mask"]])] = special.get("unk", special["pad"])
        yield np.where(tokens < 0, ~tokens, tokens)
    if end:
        yield np.array([sep])

"""The work of `prepare` for token shards: passages to tokens."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

from codistill.data.prepare.config import PrepareConfig
from codistill.data.prepare.spool import partition, read_spool
from codistill.data.shards.tokens import SUFFIX, Header, write_shard
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.storage.local import remove_scratch

_BATCH_BYTES = 1 << 20
# Shorter lines, such as headings, recur by chance and do not count as text in common.
_DISTINCT_CHARACTERS = 60


def write_tokens(
    spool: Path,
    training: np.ndarray,
    test: np.ndarray,
    vocabulary: Vocabulary,
    config: PrepareConfig,
) -> tuple[int, int]:
    """Write shards beside the spool, and return how many tokens each split has.

    Training text keeps its order. Held-out text is shuffled, so that its start is a sample, and
    it loses the lines that the training text has too.
    """
    ids = vocabulary.special_ids
    header = Header(
        tokenizer=vocabulary.fingerprint,
        dtype="<u2" if len(vocabulary) <= 1 << 16 else "<u4",
        cls_id=ids["cls"],
        sep_id=ids["sep"],
        max_seq_length=config.max_seq_length,
        masked_lm_prob=config.masked_lm_prob,
        whole_word_masking=config.whole_word_masking,
    )
    # Said outright, this keeps the library from warning when the loader's workers are forked.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    tokenizer = vocabulary.text_tokenizer()

    def write(entries: np.ndarray, split: str, edit: Callable[[str], str]) -> int:
        path = spool.with_name(f"corpus_{split}_0{SUFFIX}")
        tokens = write_shard(path, header, _stream(spool, entries, edit, tokenizer, ids)).tokens
        if not tokens:
            remove_scratch(path)
        return tokens

    lines = (line.strip() for each in read_spool(spool, test) for line in each.text.split("\n"))
    held_out, shared = {line for line in lines if len(line) >= _DISTINCT_CHARACTERS}, set[str]()

    def noted(text: str) -> str:
        shared.update(held_out.intersection(map(str.strip, text.split("\n"))))
        return text

    def unshared(text: str) -> str:
        kept = "\n".join(line for line in text.split("\n") if line.strip() not in shared)
        return kept if kept.strip() else ""

    training.sort(order="offset")
    if not (tokens := write(training, "training", noted)):
        raise InputError(f"there is no text in {', '.join(map(str, config.text))}")
    return tokens, write(test, "test", unshared)


def _stream(
    spool: Path,
    entries: np.ndarray,
    edit: Callable[[str], str],
    tokenizer: Tokenizer,
    special: dict[str, int],
) -> Iterator[np.ndarray]:
    cls, sep, end = special["cls"], special["sep"], None
    total = int(entries["size"].sum())
    with tqdm(desc="tokenising", total=total, unit="B", unit_scale=True, disable=None) as progress:
        for batch in partition(entries, _BATCH_BYTES):
            read = list(read_spool(spool, batch))
            encodings = tokenizer.encode_batch_fast([edit(passage.text) for passage in read])
            parts: list = []
            for passage, encoding in zip(read, encodings, strict=True):
                if len(tokens := np.array(encoding.ids, np.int32)):
                    # Unigram finds these among its pieces, in text that spells them.
                    spelt = (tokens == cls) | (tokens == sep) | (tokens == special["mask"])
                    tokens[spelt] = special.get("unk", special["pad"])
                    if end != (passage.document, passage.start):
                        parts.append([sep, cls] if end else [cls])
                    parts.append(tokens)
                    end = passage.document, passage.stop
            if parts:
                yield np.concatenate(parts)
            progress.update(int(batch["size"].sum()))
    if end:
        yield np.array([sep])

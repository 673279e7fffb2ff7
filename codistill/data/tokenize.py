"""The work of `prepare` for token shards: paragraphs to passages, and passages to tokens."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

from codistill.data.prepare_config import PrepareConfig
from codistill.data.spool import partition, read_spool
from codistill.data.tokens import SUFFIX, Header, write_shard
from codistill.data.vocabulary import Vocabulary
from codistill.utils.errors import InputError

PASSAGE_CHARACTERS = 4096
"""The unit that is held out. It is about twice a row of 512 tokens."""
_BATCH_BYTES = 1 << 20
_WORD_END = re.compile(r"(?<=\S)\s")


def passages(paragraphs: Iterable[str | None]) -> Iterator[tuple[int, str]]:
    """Each document's paragraphs, a line each, in parts that give the whole one's tokens.

    A part ends where a word does, since no tokenizer joins a word to the space after it.
    """
    document, text, begun = 0, "", False
    for paragraph in chain(paragraphs, [None]):
        text += "\n" * begun + paragraph if paragraph else ""
        begun, start = paragraph is not None, 0
        while len(text) - start > 3 * PASSAGE_CHARACTERS:
            end = _WORD_END.search(text, start + PASSAGE_CHARACTERS, start + 3 * PASSAGE_CHARACTERS)
            stop = end.start() if end else start + 2 * PASSAGE_CHARACTERS
            yield document, text[start:stop]
            start = stop
        text = text[start:]
        if text and (not begun or len(text) >= PASSAGE_CHARACTERS):
            yield document, text
            text = ""
        document += not begun


def write_tokens(
    spool: Path,
    training: np.ndarray,
    test: np.ndarray,
    vocabulary: Vocabulary,
    config: PrepareConfig,
) -> tuple[int, int]:
    """Write shards beside the spool, and return how many tokens each split has.

    Training text keeps its order. Held-out text is shuffled, so that its start is a sample.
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

    def write(entries: np.ndarray, split: str) -> int:
        path = spool.with_name(f"corpus_{split}_0{SUFFIX}")
        tokens = write_shard(path, header, _stream(spool, entries, tokenizer, ids)).tokens
        if not tokens:
            path.unlink()
        return tokens

    training.sort(order="offset")
    if not (tokens := write(training, "training")):
        raise InputError(f"there is no text in {', '.join(map(str, config.text))}")
    return tokens, write(test, "test")


def _stream(
    spool: Path, entries: np.ndarray, tokenizer: Tokenizer, special: dict[str, int]
) -> Iterator[np.ndarray]:
    cls, sep, end = special["cls"], special["sep"], None
    total = int(entries["size"].sum())
    with tqdm(desc="tokenising", total=total, unit="B", unit_scale=True, disable=None) as progress:
        for batch in partition(entries, _BATCH_BYTES):
            read = list(read_spool(spool, batch))
            encodings = tokenizer.encode_batch_fast([passage.text for passage in read])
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

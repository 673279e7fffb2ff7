"""From a task's text to rows of tokens, and from those to unpadded batches."""

import copy
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import warn_once
from codistill.finetuning.tasks import Split
from codistill.models.batch import Batch
from codistill.models.families import BertConfig

_ROWS_AT_ONCE = 64


class TokenRow(NamedTuple):
    ids: list[int]
    segments: list[int]
    marked: Sequence[int] = ()
    """The positions at which the model predicts, if it predicts for tokens."""
    tags: Sequence[int] = ()
    """The right class at each of those, if that is known."""
    label: float = math.nan
    """The row's class or score. An embedder's is its likeness to the row before."""


def for_split_words(vocabulary: Vocabulary) -> Vocabulary:
    """Byte-level BPE knows the start of a word by a space, which split words have lost."""
    definition = json.loads(vocabulary.definition)
    splitter = definition["pre_tokenizer"] or {}
    steps = [s for s in splitter.get("pretokenizers", [splitter]) if s.get("type") == "ByteLevel"]
    if not steps:
        return vocabulary
    steps[0]["add_prefix_space"] = True
    settings = vocabulary.settings | {"add_prefix_space": True}
    return dataclasses.replace(vocabulary, definition=json.dumps(definition), settings=settings)


def encode_texts(
    split: Split, vocabulary: Vocabulary, max_length: int, token_types: bool
) -> list[TokenRow]:
    """A row for each text or pair. One that is too long loses the end of its longer text."""
    whole, side = vocabulary.model_tokenizer(), vocabulary.settings.get("truncation_side", "right")
    cutting, rows, long = copy.deepcopy(whole), [], 0
    cutting.enable_truncation(max_length, direction=side)
    cutting.encode_special_tokens = whole.encode_special_tokens
    for start in range(0, len(split.texts), _ROWS_AT_ONCE):
        some = split.texts[start : start + _ROWS_AT_ONCE]
        ends = [[_enough(text, whole, max_length, side) for text in texts] for texts in some]
        inputs = [texts[0] if len(texts) == 1 else tuple(texts) for texts in ends]
        for given, e in zip(inputs, whole.encode_batch_fast(inputs), strict=True):
            if len(e) > max_length:
                e, long = cutting.encode_batch_fast([given])[0], long + 1
            rows.append(TokenRow(e.ids, e.type_ids if token_types else [0] * len(e)))
    if long:
        warn_once(f"{split.path}: {long:,} row(s) are cut to {max_length} tokens")
    return rows


def _enough(text: str, tokenizer: Tokenizer, tokens: int, side: str) -> str:
    """A part with well over this many tokens. Encoding a text takes a hundred times its size."""
    size = 16 * tokens
    while size < len(text):
        part = text[:size] if side == "right" else text[-size:]
        if len(tokenizer.encode(part)) > 2 * tokens:
            return part
        size *= 2
    return text


def encode_words(split: Split, vocabulary: Vocabulary, max_length: int) -> list[TokenRow]:
    """Rows that mark the first token of every word, in order. A long sentence takes several."""
    special, room = vocabulary.special_ids, max_length - 2
    words = set(chain.from_iterable(split.texts))
    encode = vocabulary.model_tokenizer().encode
    unknown = [special.get("unk", special["mask"])]  # A word may be all control characters.
    pieces = {w: encode(w, add_special_tokens=False).ids[:room] or unknown for w in words}

    def windows(sentence: list[str]) -> Iterator[tuple[list[int], list[int]]]:
        ids: list[int] = []
        starts: list[int] = []
        for word in sentence:
            if len(ids) + len(pieces[word]) > room:
                yield ids, starts
                ids, starts = [], []
            starts.append(1 + len(ids))
            ids += pieces[word]
        yield ids, starts

    rows = [
        TokenRow([special["cls"], *ids, special["sep"]], [0] * (len(ids) + 2), starts)
        for sentence in filter(None, split.texts)
        for ids, starts in windows(sentence)
    ]
    if extra := len(rows) - sum(map(bool, split.texts)):
        warn_once(f"{split.path}: sentences are split {extra:,} time(s) to fit {max_length} tokens")
    return rows


def encode_split(
    split: Split, config: BertConfig, vocabulary: Vocabulary, max_length: int
) -> list[TokenRow]:
    """As the model of `config` reads them. An embedder gets a row for each text of a pair."""
    assert config.task is not None
    if config.task.kind == "tags":
        return encode_words(split, for_split_words(vocabulary), max_length)
    if config.task.kind == "embedding":
        split = dataclasses.replace(split, texts=[[text] for row in split.texts for text in row])
    return encode_texts(split, vocabulary, max_length, bool(config.token_types))


def with_labels(rows: Sequence[TokenRow], labels: Sequence[float]) -> list[list[TokenRow]]:
    """Samples, from a label for each row, for each marked token, or for each two rows."""
    if rows[0].marked:
        tags = grouped(labels, (len(row.marked) for row in rows))
        return [[row._replace(tags=own)] for row, own in zip(rows, tags, strict=True)]
    samples = zip(grouped(rows, [len(rows) // len(labels)] * len(labels)), labels, strict=True)
    return [[*others, last._replace(label=label)] for (*others, last), label in samples]


def grouped(values: Iterable[Any], sizes: Iterable[int]) -> list[list[Any]]:
    remaining = iter(values)
    return [list(islice(remaining, size)) for size in sizes]


def longest_first(rows: Sequence[TokenRow], chosen: Sequence[int]) -> list[int]:
    """The order that a `Batch` keeps."""
    return sorted(chosen, key=lambda at: -len(rows[at].ids))


def pack(rows: Sequence[TokenRow]) -> Batch:
    """`rows` come longest first, so the model's outputs are in their order."""
    lengths = np.array([len(row.ids) for row in rows])
    ids, segments, marks = np.full((3, len(rows), lengths.max()), -1)
    for at, row in enumerate(rows):
        ids[at, : len(row.ids)], segments[at, : len(row.ids)] = row.ids, row.segments
        marks[at, list(row.marked)] = 0
    return Batch.pack(ids, segments, lengths, marks, np.zeros(len(rows)))


def inference_batches(rows: Sequence[TokenRow], tokens: int = 4096) -> Iterator[list[int]]:
    """The indices of every row, in batches of like length and of about this many tokens."""
    order, start = longest_first(rows, range(len(rows))), 0
    while start < len(order):
        size = max(1, tokens // len(rows[order[start]].ids))
        yield order[start : start + size]
        start += size

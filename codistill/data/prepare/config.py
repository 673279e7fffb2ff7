"""The options for making shards."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from codistill.errors import InputError, logger
from codistill.options.fields import SEED_LIMITS, Condition, option
from codistill.options.layers import Origin, idle_notice
from codistill.storage.urls import Location

LayoutName = Literal["auto", "wrapped", "sentences", "paragraphs"]
EncodingErrors = Literal["strict", "replace"]

NO_TOKENIZER = Condition(lambda o: not o.tokenizer, "without --tokenizer")
PAIR_OPTIONS = ("dupe_factor", "short_seq_prob", "max_predictions_per_seq")

TOKENIZER_HELP = "a Hugging Face name, a folder or a tokenizer.json"
TEXT_KEY_HELP = "the column or field that holds the text"
ENCODING_HELP = "the text's encoding, such as cp1251 (default: UTF-8)"
ENCODING_ERRORS_HELP = "stop at a byte that does not decode, or replace it and read on"


@dataclass(frozen=True, kw_only=True)
class PrepareConfig:
    text: tuple[Location, ...] = option(
        "text files, tables or folders, compressed or not, here or at URLs", positional=True
    )
    output_dir: Location = option("where to write the tokenizer and the shards")
    recipe: tuple[Path, ...] = option(
        "a TOML file, or a preset, with flags under [prepare]", (), repeats=True
    )
    vocab_size: int | None = option(
        "train a vocabulary of this size (default: one that suits the amount of text)",
        None,
        least=32,
        most=1 << 22,
    )
    tokenizer_type: Literal["wordpiece", "bpe"] | None = option(
        "the kind to train (default: wordpiece, or bpe for text with long runs without spaces)",
        None,
    )
    tokenizer: str | None = option(f"train none, but use {TOKENIZER_HELP}", None)
    vocab_file: Path | None = option(
        "train none, but use this vocab.txt",
        None,
        when=NO_TOKENIZER,
    )
    shard_format: Literal["pairs", "tokens"] | None = option(
        "masked sentence pairs, or plain tokens for a model with no next-sentence head "
        "(default: pairs for a WordPiece tokenizer that you give or size, and otherwise tokens)",
        None,
    )
    do_lower_case: bool | None = option(
        "lower-case the text, and for WordPiece strip its accents (default: as the tokenizer was "
        "made; a new WordPiece one is lower-cased, and keeps accents if they are common)",
        None,
    )
    max_seq_length: int = option("tokens in a row", 128, least=5, most=1 << 15)
    max_predictions_per_seq: int | None = option(
        "most masks in a pair (default: enough for --masked_lm_prob)", None, least=1, most=1 << 15
    )
    masked_lm_prob: float = option("share of tokens to predict", 0.15, above=0, most=1)
    whole_word_masking: bool = option("mask all the pieces of a word together", False)
    short_seq_prob: float = option("share of pairs cut to a random length", 0.1, least=0, most=1)
    dupe_factor: int = option(
        "copies of the text, each with new pairs and masks", 5, least=1, most=1000
    )
    test_fraction: float = option("share of the text to hold out", 0.02, least=0, most=0.5)
    dedup: Literal["none", "exact", "near"] = option(
        "remove the copies of a document, or its near copies too", "none"
    )
    text_layout: LayoutName = option("what a line of the text is", "auto")
    text_key: str = option(TEXT_KEY_HELP, "text")
    encoding: str | None = option(ENCODING_HELP, None)
    encoding_errors: EncodingErrors = option(ENCODING_ERRORS_HELP, "strict")
    seed: int = option("the same seed gives the same output", 42, **SEED_LIMITS)
    num_workers: int | None = option(
        "processes or threads (default: one for each core)", None, least=1, most=1 << 10
    )
    num_tasks: int | None = option(
        "divide the work into this many shares, which may run anywhere and in any order",
        None,
        least=1,
        when=Condition(lambda o: o.task_id is not None, "with --task_id"),
    )
    task_id: int | None = option("do only this share, counted from 0", None, least=0)
    ray_address: str | None = option("work on this Ray cluster: auto, or HOST:PORT", None)
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)
    """Who chose each value that is not a default."""

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.task_id is not None and self.task_id >= (self.num_tasks or 0):
            raise InputError(f"--task_id {self.task_id} needs a --num_tasks that is more than it")

    def note_unused(self, reason: str, *names: str) -> None:
        """Name any of these options that the user has set."""
        for notice in idle_notice(self.origins, reason, names):
            logger.warning(notice)

    @property
    def predictions_per_seq(self) -> int:
        return self.max_predictions_per_seq or math.ceil(self.max_seq_length * self.masked_lm_prob)


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None

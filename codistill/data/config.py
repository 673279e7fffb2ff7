"""The options for making shards, and for reading them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from codistill.utils.errors import InputError
from codistill.utils.options import SEED_LIMITS, free, option

LayoutName = Literal["auto", "wrapped", "sentences", "paragraphs"]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data"""

    input_file: str = free("the shards: a folder, a glob or a zip", common=True)
    vocab_file: Path | None = free("the shards' vocab.txt (default: the one beside them)", None)
    train_batch_size: int = option(
        "the sequences in one update of one team", 32, least=1, most=1 << 20, common=True
    )
    gradient_accumulation_steps: int = free(
        "the micro-batches in one update", 1, least=1, most=1 << 20, common=True
    )
    dynamic_masking: bool = option("draw fresh masks for every sample", False, common=True)
    whole_word_masking: bool = option("make those masks cover whole words", False)
    num_workers: int = free("the loader processes of each rank", 1, least=0, most=256)

    def __post_init__(self) -> None:
        if self.whole_word_masking and not self.dynamic_masking:
            raise InputError("--whole_word_masking needs --dynamic_masking; or give it to prepare")

    def micro_batch_size(self, team_size: int) -> int:
        size, steps = self.train_batch_size, self.gradient_accumulation_steps
        if size % (unit := team_size * steps):
            fits = " or ".join(str(n * unit) for n in (size // unit, size // unit + 1) if n)
            micro = f" × {steps} --gradient_accumulation_steps" * (steps > 1)
            raise InputError(
                f"--train_batch_size {size} does not divide among a team's {team_size} "
                f"rank(s){micro}; try {fits}"
            )
        return size // unit


@dataclass(frozen=True, kw_only=True)
class PrepareConfig:
    text: tuple[Path, ...] = option("text files, folders, .gz or JSON Lines", positional=True)
    output_dir: Path = option("where to write vocab.txt and the shards")
    recipe: Path | None = option("a TOML file, or a preset, with flags under [prepare]", None)
    vocab_size: int | None = option("train a vocabulary of this size", None, least=32, most=1 << 22)
    vocab_file: Path | None = option("use this vocab.txt, and train none", None)
    do_lower_case: bool | None = option(
        "lower-case and strip accents (default: yes, or as --vocab_file was made)", None
    )
    max_seq_length: int = option("tokens in a row", 128, least=5, most=1 << 15)
    max_predictions_per_seq: int | None = option(
        "most masks in a row (default: enough for --masked_lm_prob)", None, least=1, most=1 << 15
    )
    masked_lm_prob: float = option("share of tokens to predict", 0.15, above=0, most=1)
    whole_word_masking: bool = option("mask all the pieces of a word together", False)
    short_seq_prob: float = option("share of rows cut to a random length", 0.1, least=0, most=1)
    dupe_factor: int = option(
        "copies of the text, each with new pairs and masks", 5, least=1, most=1000
    )
    test_fraction: float = option("share of the text to hold out", 0.02, least=0, most=0.5)
    text_layout: LayoutName = option("what a line of the text is", "auto")
    text_key: str = option("the field of a JSON Lines record that holds its text", "text")
    encoding: str | None = option("of the text, such as cp1251 (default: detected)", None)
    seed: int = option("the same seed gives the same output", 42, **SEED_LIMITS)
    num_workers: int | None = option(
        "processes (default: one for each core)", None, least=1, most=1 << 10
    )

    def __post_init__(self) -> None:
        if self.vocab_size is None and self.vocab_file is None:
            raise InputError("give either --vocab_size, to train a vocabulary, or --vocab_file")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not a known text encoding") from None

    @property
    def predictions_per_seq(self) -> int:
        return self.max_predictions_per_seq or math.ceil(self.max_seq_length * self.masked_lm_prob)

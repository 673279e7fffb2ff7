"""The options of `codistill prepare`."""

import math
from dataclasses import dataclass
from pathlib import Path

from codistill.data.text import LayoutName
from codistill.errors import InputError
from codistill.flags import SEED_LIMITS, option


@dataclass(frozen=True, kw_only=True)
class PrepareOptions:
    text: tuple[Path, ...] = option("text files, folders, .gz or JSON Lines", positional=True)
    output_dir: Path = option("where to write vocab.txt and the shards")
    recipe: Path | None = option("a TOML file, or a preset, with flags under [prepare]", None)
    vocab_size: int | None = option(
        "train a vocabulary of this many pieces", None, least=32, most=1 << 22
    )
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

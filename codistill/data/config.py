"""The options for reading shards."""

import glob
import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from codistill.data.prepare.config import (
    ENCODING_ERRORS_HELP,
    ENCODING_HELP,
    NO_TOKENIZER,
    TEXT_KEY_HELP,
    TOKENIZER_HELP,
    EncodingErrors,
    check_encoding,
)
from codistill.errors import InputError
from codistill.options.fields import Condition, free, number, option
from codistill.storage.cache import CACHE_VARIABLE

_MASKING_STAGE = 0.05
SHARD_CACHE_GB, SHARD_CACHE_VARIABLE = 20, "CODISTILL_SHARD_CACHE_GB"

_TEXT = Condition(lambda o: o.text, "with --text")
_TRAINS_VOCABULARY = Condition(
    lambda o: o.text and not (o.tokenizer or o.vocab_file or o.init_checkpoint or o.teacher),
    "with --text, for a new model that has no tokenizer or teacher",
)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data"""

    text: tuple[Path, ...] = free(
        "text files, tables or folders, to tokenize and train on",
        (),
        common=True,
        repeats=True,
        replaces=["input_file"],
    )
    input_file: str = free(
        "prepared shards: a folder, glob, zip or URL; several, with commas between, are mixed",
        "",
        common=True,
        replaces=["text"],
    )
    input_weights: str | None = free(
        "each source's share of the samples, such as 3,1 (default: by their sizes)", None, kept=True
    )
    tokenizer: str | None = free(f"{TOKENIZER_HELP} (default: the shards' or the model's)", None)
    vocab_file: Path | None = free(
        "the shards' vocab.txt (default: the one beside them)",
        None,
        replaces=["tokenizer"],
        when=NO_TOKENIZER,
    )
    vocab_size: int | None = option(
        "the size of the vocabulary to train (default: one that suits the text and the model)",
        None,
        least=32,
        most=1 << 22,
        needs=_TRAINS_VOCABULARY,
    )
    text_key: str = free(TEXT_KEY_HELP, "text", when=_TEXT, kept=True)
    encoding: str | None = free(ENCODING_HELP, None, when=_TEXT, kept=True)
    encoding_errors: EncodingErrors = free(ENCODING_ERRORS_HELP, "strict", when=_TEXT, kept=True)
    max_seq_length: int | None = free(
        "the tokens in a sample of token shards (default: as prepared, or 512 for --text)",
        None,
        kept=True,
    )
    masked_lm_prob: float | None = free(
        "the share of tokens to predict in token shards (default: as prepared)",
        None,
        above=0,
        most=1,
        kept=True,
    )
    extra_masking: float = option(
        "mask this much more of the tokens at first, falling to no more by the phase's end",
        0.45,
        least=0,
        below=1,
    )
    extra_masking_falls: Literal["in_cooldown", "throughout"] = option(
        "when it falls; a run can be extended without a trace only if that is in the cooldown",
        "in_cooldown",
        when=Condition(
            lambda o: o.extra_masking and o.lr_schedule == "wsd",
            "with --extra_masking and --lr_schedule wsd",
        ),
    )
    train_batch_size: int = option(
        "the sequences in one update of one team", 32, least=1, most=1 << 20, common=True
    )
    gradient_accumulation_steps: int = free(
        "the micro-batches in one update (default: the fewest that fit in memory)",
        1,
        least=1,
        most=1 << 20,
    )
    dynamic_masking: bool = option("draw fresh masks for every sample", True)
    whole_word_masking: bool = option("make fresh masks cover whole words", False)
    num_workers: int | None = free(
        "the loader processes of each rank (default: 1, or on a GPU up to 6)",
        None,
        least=0,
        most=256,
    )

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        count = len(self.text or self.sources)
        if self.weights and len(self.weights) != count:
            raise InputError(
                f"--input_weights {self.input_weights} must give a weight for each of the "
                f"{count} source(s) in {'--text' if self.text else '--input_file'}"
            )

    @cached_property
    def sources(self) -> list[str]:
        """The names between commas, unless the whole names some files."""
        if not (whole := self.input_file):
            return []
        if "," not in whole or Path(whole).exists() or glob.glob(whole, recursive=True):
            return [whole]
        return [os.path.expanduser(name) for name in map(str.strip, whole.split(",")) if name]

    @property
    def weights(self) -> list[float]:
        try:
            weights = list(map(number, self.input_weights.split(","))) if self.input_weights else []
        except InputError as error:
            raise InputError(f"each of --input_weights {error}") from None
        if not all(0 < weight < 1e30 for weight in weights):
            raise InputError(f"--input_weights {self.input_weights} must all be more than 0")
        return weights

    def extra_masking_at(self, progress: float) -> float:
        """It falls in stages as `progress` goes to 1, so that batches keep one shape for long."""
        stages = math.ceil(self.extra_masking / _MASKING_STAGE - 1e-9)
        return self.extra_masking * round(stages * (1 - progress)) / max(1, stages)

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
class StorageConfig:
    """Object storage"""

    cache_dir: Path | None = free(
        "the local folder for what is read from or written to a URL "
        f"(default: {CACHE_VARIABLE}, or ~/.cache/codistill)",
        None,
    )
    shard_cache_gb: float | None = free(
        "the most that is kept there of shards at URLs "
        f"(default: {SHARD_CACHE_VARIABLE}, or {SHARD_CACHE_GB})",
        None,
        least=0.01,
        when=Condition(lambda o: "://" in f"{o.input_file}{o.eval_dir}", "to shards at a URL"),
    )

    def apply(self) -> None:
        """Through the environment, they reach every reader in this process and in its workers."""
        given = {CACHE_VARIABLE: self.cache_dir, SHARD_CACHE_VARIABLE: self.shard_cache_gb}
        os.environ.update({name: str(value) for name, value in given.items() if value})

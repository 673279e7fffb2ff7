"""The options for reading labelled tasks, and for fine-tuning on them."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from codistill.data.prepare.config import (
    ENCODING_ERRORS_HELP,
    ENCODING_HELP,
    EncodingErrors,
    check_encoding,
)
from codistill.errors import InputError
from codistill.optim.config import PrecisionName
from codistill.options.fields import option

TaskKind = Literal["classification", "regression", "tagging"]
Metric = Literal["accuracy", "f1", "macro_f1", "matthews_correlation", "pearson", "spearman"]

_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 3, 30, 300
# These tell small models apart. On MRPC, STS-B, WNUT-17 and BLiMP, such models are all near chance.
QUICK_TASKS, QUICK_STEPS, QUICK_PAIRS = ("banking77", "sst2", "ud_ewt"), 100, 50


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """How a task's files are read."""

    text_column: tuple[str, ...] = option(
        "a column's name or number, or two for pairs (default: inferred)", ()
    )
    label_column: str | None = option("the column to predict (default: inferred)", None)
    task_type: TaskKind | None = option("the kind of task (default: inferred)", None)
    label_names: tuple[str, ...] = option("the names of the labels 0, 1, 2 and so on", ())
    skip_labels: tuple[str, ...] = option(
        "labels whose rows are left out (default: - and -1, where they mean no label)", ()
    )
    metric: Metric | None = option("the main measure (default: the task's usual one)", None)
    delimiter: str | None = option("a table's separator, or tab (default: inferred)", None)
    quoting: Literal["csv", "none"] | None = option(
        "whether quotes enclose a table's fields, or are text (default: inferred)", None
    )
    header: bool | None = option(
        "the first row names the columns; --no_header numbers them (default: inferred)", None
    )
    decimal: Literal["point", "comma"] | None = option(
        "the decimal mark of scores (default: inferred)", None
    )

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError("--delimiter takes one character other than a quote, or tab")
        if len(self.text_column) > 2:
            raise InputError("--text_column takes one column, or two for pairs")
        if len(set(self.label_names)) < len(self.label_names):
            raise InputError("--label_names gives a name twice")

    @property
    def separator(self) -> str:
        return "\t" if self.delimiter in ("tab", "\\t") else self.delimiter or ""


@dataclass(frozen=True, kw_only=True)
class TaskConfig(TableConfig):
    """The task"""

    train_file: Path = option("labelled rows, as CSV, TSV, JSON Lines, Parquet or CoNLL")
    eval_file: Path = option("other labelled rows, on which the model is measured")
    encoding: str | None = option(ENCODING_HELP, None)
    encoding_errors: EncodingErrors = option(ENCODING_ERRORS_HELP, "strict")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)


@dataclass(frozen=True, kw_only=True)
class SuiteConfig:
    """The tasks"""

    tasks: Path = option("a folder with a subfolder for each task")
    only: tuple[str, ...] = option("the subfolders to use (default: all)", ())
    quick: bool = option(
        f"use only {', '.join(QUICK_TASKS)}, with --max_steps {QUICK_STEPS} "
        f"and --max_pairs {QUICK_PAIRS}",
        False,
    )
    max_pairs: int | None = option(
        "the minimal pairs to use from each of BLiMP's files (default: all)", None, least=1
    )

    @property
    def pairs(self) -> int | None:
        return self.max_pairs or (QUICK_PAIRS if self.quick else None)

    def shortened(self, config: "FinetuneConfig") -> "FinetuneConfig":
        """A length that the user gave wins over the quick suite's."""
        stated = config.max_steps or config.num_train_epochs
        return replace(config, max_steps=QUICK_STEPS) if self.quick and not stated else config


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig:
    """Fine-tuning"""

    new_head: bool = option("replace the head of a model that is already fine-tuned", False)
    learning_rate: float | None = option(
        "the peak learning rate (default: 3e-5 × (768 / width)², and at most 2e-3)", None, above=0
    )
    num_train_epochs: float | None = option(
        f"the passes over the rows (default: {_USUAL_EPOCHS}, or up to {_MOST_EPOCHS} "
        f"to reach {_FEWEST_STEPS} steps)",
        None,
        above=0,
        most=1e6,
    )
    max_steps: int | None = option("shorten the schedule to this many updates", None, least=1)
    train_batch_size: int = option("the rows in a batch", 32, least=1, most=1 << 20)
    max_seq_length: int = option("the most tokens in a row, if the model allows", 512, least=8)
    optimizer: Literal["adam", "lamb", "muon"] = option("adam is AdamW", "adam")
    warmup_proportion: float = option("the share of the steps that warm up", 0.1, least=0, below=1)
    weight_decay_rate: float = option("the weight decay; biases and norms get none", 0.01, least=0)
    precision: PrecisionName = option("auto is bf16 where that is faster, else fp32", "auto")

    def peak_lr(self, width: int) -> float:
        return self.learning_rate or min(2e-3, 3e-5 * (768 / width) ** 2)

    def steps(self, rows: int) -> int:
        in_epoch = math.ceil(rows / self.train_batch_size)
        usual = min(max(_USUAL_EPOCHS, math.ceil(_FEWEST_STEPS / in_epoch)), _MOST_EPOCHS)
        steps = math.ceil(in_epoch * (self.num_train_epochs or usual))
        return min(steps, self.max_steps or steps)

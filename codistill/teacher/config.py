"""The options for learning from a frozen teacher, and for caching one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from codistill.codistillation.config import LOSS_ALIASES, LossName
from codistill.errors import InputError
from codistill.optim.config import PrecisionName
from codistill.options.fields import Condition, free, option

_RUNS = Condition(lambda o: o.teacher, "with --teacher")
_TEACHES = Condition(lambda o: o.teacher or o.teacher_cache, "with --teacher")


@dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    """A frozen teacher"""

    model: str | None = free(
        "distil this run, Hugging Face model or older checkpoint", None, flag="teacher", common=True
    )
    config_file: Path | None = free(
        "the teacher's JSON, for an older checkpoint", None, flag="teacher_config_file", needs=_RUNS
    )
    precision: PrecisionName | None = option(
        "the teacher's precision (default: --precision)",
        None,
        flag="teacher_precision",
        needs=_TEACHES,
    )
    ranks: int = free(
        "run it on the job's last N ranks",
        0,
        least=0,
        most=1 << 10,
        flag="teacher_ranks",
        needs=_RUNS,
    )
    cache: Path | None = free("a folder that cache-teacher filled", None, flag="teacher_cache")
    weight: float | None = option(
        "its loss's factor (default: --distillation_weight if given, else 1)",
        None,
        least=0,
        flag="teacher_weight",
        needs=_TEACHES,
    )
    temperature: float | None = option(
        "its own --distillation_temperature",
        None,
        above=0,
        flag="teacher_temperature",
        needs=_TEACHES,
    )
    loss: LossName | None = option(
        "the direction (default: --distillation_loss if given, else forward_kl)",
        None,
        flag="teacher_loss",
        aliases=LOSS_ALIASES,
        needs=_TEACHES,
    )
    task_weight: float = option(
        "the factor on the losses against the labels", 1.0, least=0, needs=_TEACHES
    )
    hidden_weight: float = option(
        "the factor on the error in its last hidden states (1 if it has no masked-LM head)",
        0.0,
        least=0,
        needs=_TEACHES,
    )
    init_teacher_layers: str | None = option(
        "start from these of its layers, such as 0,5,11", None, needs=_RUNS
    )

    @property
    def enabled(self) -> bool:
        return bool(self.model or self.cache)

    def __post_init__(self) -> None:
        if self.cache and self.ranks:
            raise InputError("--teacher_cache leaves --teacher_ranks nothing to do; give only one")


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """The cache"""

    input_file: str = option("the shards: a folder, a glob or a zip")
    output_dir: Path | None = option("where it goes (default: teacher-cache, by the shards)", None)
    top_k: int | None = option("store the k likeliest tokens, not hidden states", None, least=1)
    temperature: float | None = option("for --top_k, as in training (default: 1)", None, above=0)
    precision: PrecisionName = option("the precision at which the teacher runs", "auto")
    store_as: Literal["fp16", "fp32"] | None = option(
        "the type of the stored hidden states (default: fp16)", None
    )
    batch_size: int = option("the rows in a batch", 64, least=1)

    def __post_init__(self) -> None:
        if self.temperature and not self.top_k:
            raise InputError("--temperature applies only with --top_k; hidden states suit any")

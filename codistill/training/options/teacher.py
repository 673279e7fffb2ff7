"""The options for learning from a frozen teacher."""

from dataclasses import dataclass
from pathlib import Path

from codistill.errors import InputError
from codistill.exchange.settings import LossName
from codistill.flags import fields, option
from codistill.losses import Divergence
from codistill.training.options.files import free
from codistill.training.options.teams import TeamOptions
from codistill.training.precision import PrecisionName

_NEED_WEIGHTS = ("teacher_config_file", "teacher_ranks", "init_teacher_layers")


@dataclass(frozen=True, kw_only=True)
class TeacherOptions(TeamOptions):
    teacher: str | None = free(
        "a run, a snapshot, a Hugging Face folder or name, or an older checkpoint",
        None,
        section="a frozen teacher",
    )
    teacher_config_file: Path | None = free("the JSON for an older checkpoint", None)
    teacher_precision: PrecisionName | None = option("(default: --precision)", None)
    teacher_ranks: int = free(
        "run it on the job's last N ranks, split by layers", 0, least=0, most=1 << 10
    )
    teacher_cache: Path | None = free("read its predictions from `cache-teacher`'s folder", None)
    teacher_weight: float | None = option("(default: --distillation_weight)", None, least=0)
    teacher_temperature: float | None = option(
        "(default: --distillation_temperature)", None, above=0
    )
    teacher_loss: LossName | None = option(
        "(default: --distillation_loss if given, else cross_entropy)", None
    )
    task_weight: float = option(
        "the factor on the masked-LM and next-sentence losses", 1.0, least=0
    )
    hidden_weight: float = option("the factor on the error in its last hidden states", 0.0, least=0)
    init_teacher_layers: str | None = option("start from these of its layers, such as 0,5,11", None)

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher or self.teacher_cache)

    @property
    def teacher_divergence(self) -> Divergence:
        return Divergence(
            self.distillation_weight if self.teacher_weight is None else self.teacher_weight,
            self.teacher_temperature or self.distillation_temperature,
            reverse=(self.teacher_loss or self.distillation_loss) == "kl_divergence",
        )

    def check_teacher(self) -> None:
        for name in fields(TeacherOptions).keys() - fields(TeamOptions).keys():
            given = getattr(self, name) != fields(self)[name].default
            if given and not (self.teacher if name in _NEED_WEIGHTS else self.has_teacher):
                raise InputError(f"--{name} applies only with --teacher")
        if self.teacher_cache and self.teacher_ranks:
            raise InputError("--teacher_cache leaves --teacher_ranks nothing to do; give only one")

"""The config of `codistill distill`: a training run whose models are cut out of its teacher."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from codistill.checkpoint.config import InitConfig
from codistill.checkpoint.migrate import RemovedConfig
from codistill.codistillation.config import DistillConfig
from codistill.compat.config import LegacyConfig
from codistill.config import TrainConfig
from codistill.errors import InputError
from codistill.finetuning.config import TableConfig, TaskConfig
from codistill.options.fields import build, fields, free, values
from codistill.students.config import StudentConfig
from codistill.sync.config import DiLoCoConfig
from codistill.teacher.config import TeacherConfig

OF_MASKED_LMS = (
    *("input_file", "input_weights", "masked_lm_prob", "extra_masking", "whole_word_masking"),
    *("eval_steps", "eval_on_start", "eval_dir", "num_eval_examples", "eval_batch_size"),
    "teacher_loss",
)
_OTHERS = """
    tokenizer vocab_file vocab_size dynamic_masking extra_masking_falls target_mlm_accuracy phase2
    phase1_end_step resume_teams teacher_config_file teacher_cache init_teacher_layers fsdp
    tensor_parallel tensor_parallel_size link_mbps
"""


@dataclass(frozen=True, kw_only=True)
class LabelsConfig(TableConfig):
    """Labelled files"""

    train_file: Path | None = free("labelled rows, which the students also learn from", None)
    eval_file: Path | None = free("labelled rows on which every model is measured", None)


@dataclass(frozen=True, kw_only=True)
class NamedTeacherConfig(TeacherConfig):
    """The teacher"""

    model: str = free("a run, or a Hugging Face folder or name", flag="teacher", positional=True)


@dataclass(frozen=True, kw_only=True)
class DistillRunConfig(TrainConfig):
    command = "distill"
    common: ClassVar[tuple[str, ...]] = (
        *("teacher", "num_layers", "hidden_size", "text", "train_file", "eval_file", "output_dir"),
        *("epochs", "max_steps", "learning_rate", "train_batch_size", "num_ranks", "dry_run"),
    )
    withheld: ClassVar[frozenset[str]] = frozenset(_OTHERS.split()).union(
        *map(fields, (InitConfig, DiLoCoConfig, LegacyConfig, RemovedConfig)),
        fields(DistillConfig).keys() - {"distillation_weight"},
    )

    teacher: NamedTeacherConfig
    students: StudentConfig
    labels: LabelsConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {name for name, origin in self.origins.items() if origin.by_user}
        for name in sorted(given & set(OF_MASKED_LMS if self.has_task else fields(LabelsConfig))):
            what = "a masked LM" if self.has_task else "a teacher that has a task"
            raise InputError(
                f"--{name} applies only to {what}, and {self.teacher.model} is not one"
            )

    @property
    def has_task(self) -> bool:
        return self.students.teacher_kind != "masked_lm"

    @property
    def starts_trained(self) -> bool:
        return True

    @property
    def task_files(self) -> TaskConfig:
        """Either labelled file stands for the other, if that is not given."""
        train, evaluation = self.labels.train_file, self.labels.eval_file
        files = {"train_file": train or evaluation, "eval_file": evaluation or train}
        return build(TaskConfig, values(self) | files)

    def settings(self) -> dict:
        """How the labelled files are read shows in the data's checksum."""
        return {k: v for k, v in super().settings().items() if k not in fields(LabelsConfig)}

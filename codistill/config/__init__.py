"""The whole config of a training run: each part's own, and the checks that span several."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from codistill.checkpoint.config import CheckpointConfig, InitConfig
from codistill.checkpoint.migrate import RemovedConfig
from codistill.codistillation.config import DistillConfig
from codistill.compat.config import UNUSED, LegacyConfig
from codistill.data.config import DataConfig, StorageConfig
from codistill.distributed.config import ParallelConfig, RuntimeConfig, ranks_per_team
from codistill.errors import InputError, did_you_mean
from codistill.eval.config import EvalConfig
from codistill.metrics.config import MetricsConfig
from codistill.metrics.peaks import Card, read_gpus
from codistill.optim.config import OptimizerConfig, PrecisionConfig, ScheduleConfig
from codistill.options.fields import SEED_LIMITS, Condition, build, fields, free, values
from codistill.options.layers import DEFAULT, Origin, idle_notice
from codistill.storage.urls import Location
from codistill.sync.config import DiLoCoConfig
from codistill.teacher.config import TeacherConfig

STORED = Origin("the stored run")
TRAINED = Origin("the default for trained weights")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    command: ClassVar[str] = "train"

    recipe: tuple[Path, ...] = free(
        "a TOML file of flags, or a preset's name", (), common=True, repeats=True
    )
    seed: int = free("the seed; on resume, the snapshot's wins", 42, common=True, **SEED_LIMITS)
    print_config: bool = free("print every setting and who chose it, as TOML, and stop", False)
    dry_run: bool = free(
        "check the job, print what it would do and cost, and stop", False, common=True
    )
    gpus: str | None = free(
        "in a dry run, plan for these GPUs and not for this machine, as in 16xH100",
        None,
        common=True,
        needs=Condition(lambda o: o.dry_run or o.print_config, "with --dry_run or --print_config"),
    )
    link_mbps: float | None = free(
        "in a dry run, compare the methods on a link of this speed",
        None,
        above=0,
        needs=Condition(lambda o: o.dry_run, "with --dry_run"),
    )
    data: DataConfig
    init: InitConfig
    schedule: ScheduleConfig
    optimizer: OptimizerConfig
    precision: PrecisionConfig
    distill: DistillConfig
    diloco: DiLoCoConfig
    teacher: TeacherConfig
    checkpoint: CheckpointConfig
    storage: StorageConfig
    eval: EvalConfig
    metrics: MetricsConfig
    parallel: ParallelConfig
    runtime: RuntimeConfig
    legacy: LegacyConfig
    removed: RemovedConfig
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)
    """Who chose each value that is not a default."""

    def __post_init__(self) -> None:
        distill, parallel = self.distill, self.parallel
        if self.job_teams.stop > self.num_teams:
            raise InputError(
                f"--team_index {distill.team_index} must be less than --num_teams {self.num_teams}"
            )
        if distill.folder and not (distill.enabled or self.diloco.every):
            raise InputError(
                "--exchange_dir applies only with --online_distillation weights or overlap, "
                "or with --diloco_steps"
            )
        if self.averages_between_jobs and self.teacher.ranks:
            raise InputError(
                "--teacher_ranks cannot follow a team that skips steps, as one may with "
                "--exchange_dir and --diloco_steps; run the teacher on every rank, or cache it"
            )
        if self.averages_between_jobs and self.diloco.deadline >= parallel.timeout:
            raise InputError(
                f"--diloco_deadline {self.diloco.deadline:g} must be less than "
                f"--timeout {parallel.timeout:g}, since the last round may take that long"
            )
        apart = self.diloco.every or parallel.fsdp or parallel.tensor_parallel_size > 1
        if distill.family and apart:
            raise InputError(
                "every rank holds a family's models whole, so leave out --fsdp, "
                "--tensor_parallel_size and --diloco_steps"
            )
        if self.init.init_checkpoint and self.teacher.init_teacher_layers:
            raise InputError("give either --init_checkpoint or --init_teacher_layers")
        if self.teacher.ranks % (shards := parallel.layer_shards):
            raise InputError(
                f"--tensor_parallel all splits each of the teacher's stages over {shards} ranks, "
                f"so --teacher_ranks must be a multiple of {shards}, not {self.teacher.ranks}"
            )
        known = {*fields(self), "model", "models", "data", "all"}
        for name in sorted(self.checkpoint.allowed_changes - known):
            raise InputError(f"--allow_changes: unknown option {name}{did_you_mean(name, known)}")

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, DEFAULT)

    def choosing(self, origin: str, **changes: Any) -> Self:
        """With these values, whoever had chosen them before."""
        origins = {**self.origins, **dict.fromkeys(changes, Origin(origin))}
        return build(type(self), values(self) | changes | {"origins": origins})

    def implying(self, origin: str, **changes: Any) -> Self:
        """With those of these values that nobody has chosen."""
        return self.choosing(origin, **{k: v for k, v in changes.items() if k not in self.origins})

    def no_effect(self, reason: str, *names: str) -> list[str]:
        """A notice of any of these options that the user has set."""
        every = values(self)
        return idle_notice(self.origins, reason, (name for name in names if every[name]))

    def extra_masking_at(self, phase_step: int) -> float:
        flat, start = self.schedule.flat_steps, 0
        if flat and self.data.extra_masking_falls == "in_cooldown":
            start = flat[-1]
        progress = max(0, phase_step - start) / max(1, self.schedule.max_steps - start)
        return self.data.extra_masking_at(progress)

    @property
    def card(self) -> Card | None:
        return None if self.gpus is None else read_gpus(self.gpus)[1]

    @property
    def starts_trained(self) -> bool:
        return bool(self.init.init_checkpoint or self.teacher.init_teacher_layers)

    @property
    def has_task(self) -> bool:
        """Whether the models learn a task from rows of text, and not masked tokens from shards."""
        return False

    @property
    def averages_between_jobs(self) -> bool:
        return bool(self.distill.folder and self.diloco.every)

    @property
    def num_teams(self) -> int:
        """Jobs that average need not know how many there are, so each counts up to its own."""
        if self.averages_between_jobs and not self.distill.num_teams:
            return max(2, (self.distill.team_index or 0) + 1)
        return self.distill.num_teams or (2 if self.distill.enabled or self.diloco.every else 1)

    @property
    def job_teams(self) -> range:
        """The teams that this job trains."""
        index = self.distill.team_index
        return range(self.num_teams) if index is None else range(index, index + 1)

    @property
    def groups(self) -> int:
        """Into how many the job's ranks are split. A family's teams all share theirs."""
        return 1 if self.distill.family else len(self.job_teams)

    def teams_of(self, group: int) -> range:
        return self.job_teams if self.distill.family else self.job_teams[group : group + 1]

    @property
    def fewest_ranks(self) -> int:
        return self.groups * self.parallel.tensor_parallel_size + self.teacher.ranks

    def team_size(self, world_size: int) -> int:
        students = world_size - self.teacher.ranks
        try:
            return ranks_per_team(students, self.groups, self.parallel.tensor_parallel_size)
        except InputError as error:
            aside = f"besides --teacher_ranks {self.teacher.ranks}, " * bool(self.teacher.ranks)
            raise InputError(f"{aside}{error}") from None

    def as_json(self) -> dict[str, Any]:
        resolved: dict[str, Any] = {
            "num_teams": self.num_teams,
            "distillation_loss": self.distill.loss_name,
        }
        used = (item for item in (values(self) | resolved).items() if item[0] not in UNUSED)
        return {name: _as_json(value) for name, value in used}

    def settings(self) -> dict[str, Any]:
        """The options that decide what is learnt."""
        known = fields(self)
        return {k: v for k, v in self.as_json().items() if "free" not in known[k].metadata}


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_as_json, value))
    return str(value) if isinstance(value, Location) else value

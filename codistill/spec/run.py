"""Everything that a job will use, worked out and checked before its first step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from codistill.checkpoint.changes import check_unchanged
from codistill.checkpoint.resume import ResumePoint, find_resume_point
from codistill.checkpoint.run_folder import check_folder
from codistill.checkpoint.snapshot import RunRecord, Snapshot
from codistill.compat.config import UNUSED
from codistill.compat.loading import LegacyHints
from codistill.compat.resume import LegacyResume
from codistill.config import STORED, TrainConfig
from codistill.config.distill import DistillRunConfig
from codistill.data.loader import Request, SampleSource
from codistill.data.rows import Rows
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import check_one_kind, find_shards, training_vocabulary
from codistill.distributed.startup import Share, alone, once
from codistill.metrics.jsonl import metrics_path, rows_until
from codistill.metrics.trackers import check_trackers
from codistill.models.batch import Batch
from codistill.models.config import limits_of
from codistill.optim.precision import choose_precision
from codistill.options.layers import naming_origins
from codistill.spec.data import TrainingData, open_data, with_held_out
from codistill.spec.execution import Execution, choose_execution
from codistill.spec.implied import (
    relative_rates,
    with_evaluations,
    with_schedule,
    with_snapshots,
    with_team_settings,
)
from codistill.spec.models import TeamModels
from codistill.spec.students import with_student_schedule
from codistill.spec.task_data import open_task_data, with_varied_rows
from codistill.spec.teacher import choose_teacher, open_teacher
from codistill.teacher.spec import TeacherSpec

_TOKENS_IN_A_SAMPLE = 1024


@dataclass(frozen=True)
class RunSpec:
    config: TrainConfig
    team_size: int
    models: TeamModels
    teacher: TeacherSpec | None
    limits: Limits
    precision: str
    execution: Execution
    data: TrainingData
    resume: ResumePoint
    on_target: bool
    """Whether the run has already reached `--target_mlm_accuracy`."""
    notes: list[str]
    """What the user should know, though it does not stop the job."""

    @property
    def dp_size(self) -> int:
        """The slices of a team's batch. Ranks that split the layers between them share one."""
        return self.team_size // self.config.parallel.layer_shards

    @property
    def last_step(self) -> int:
        return self.resume.state.phase_start + self.config.schedule.max_steps

    @property
    def steps_left(self) -> int:
        return max(0, self.last_step - self.resume.state.step)

    @property
    def runs_teacher(self) -> bool:
        """Whether each student's rank does."""
        return bool(self.teacher and not (self.teacher.cache or self.config.teacher.ranks))

    @property
    def stop_step(self) -> int:
        """Where this job stops, which `--steps_this_run` may put before the phase's end."""
        if self.on_target:
            return self.resume.state.step
        early = self.config.checkpoint.steps_this_run
        start = self.resume.state.phase_start
        return self.last_step if early < 0 else min(self.last_step, start + early)

    @property
    def trains_mlm_head(self) -> bool:
        """If not, as when only hidden states are distilled, its loss says nothing of the model."""
        if self.config.has_task:
            return False
        return bool(self.config.teacher.task_weight or (self.teacher and self.teacher.heads))

    @property
    def settings(self) -> dict:
        """What decides the run's course."""
        inputs = {"data": self.data.setting, "teacher": self.teacher and self.teacher.setting}
        return self.config.settings() | self.models.settings(self.config) | inputs

    @property
    def record(self) -> RunRecord:
        return RunRecord(self.settings, self.config.as_json())

    @property
    def held_out(self) -> list[Rows]:
        return [batch for source in self.data.held_out for batch in source.batches]

    def samples(self) -> SampleSource:
        return self.data.samples()

    def first_batches(self) -> Iterator[Batch]:
        """A little of the text, the same on every rank."""
        size = math.ceil(_TOKENS_IN_A_SAMPLE / self.data.tokens_per_sample)
        with closing(self.samples()) as samples:
            yield from (Batch.pack(*samples.read(Request(0, n * size, size))) for n in range(8))

    def rate_factor(self, team: int) -> float:
        """A family's smaller models learn at higher rates than the run's."""
        if not self.config.distill.family or self.config.starts_trained:
            return 1.0
        return relative_rates(self.config, self.models.configs)[team]


def build_run_spec(
    config: TrainConfig,
    world_size: int,
    device: torch.device,
    share: Share = alone,
    scales: Sequence[float] = (),
) -> RunSpec:
    """This writes nothing outside the cache.

    With `share`, every rank calls it and they divide the reading. With `scales`, each source is a
    sample of a text that is so many times larger.
    """
    with naming_origins(config.origins):
        return _build_run_spec(config, world_size, device, share, scales)


def _build_run_spec(
    config: TrainConfig,
    world_size: int,
    device: torch.device,
    share: Share,
    scales: Sequence[float],
) -> RunSpec:
    notes = config.no_effect("nothing needs it", *UNUSED)
    unchosen = config.settings().keys() - config.origins.keys() - {"num_teams"}
    if config.schedule.epochs or config.schedule.max_tokens:
        unchosen -= {"max_steps"}
    team_size = config.team_size(world_size)
    dp_size = team_size // config.parallel.layer_shards
    if config.origin("train_batch_size").by_user:  # This is known before any file is read.
        config.data.micro_batch_size(dp_size)
    check_trackers(config.metrics)
    splits = share(find_shards, config.data.sources)
    check_one_kind(shards := [shard for each in splits for shard in each.training + each.test])
    pairs = bool(shards) and not shards[0].holds_tokens
    resume = _resume_point(config, notes, share)

    teacher = None
    if config.teacher.enabled:
        teacher = once(share, lambda: choose_teacher(config, resume, device))
    models = TeamModels.choose(config, resume, teacher, notes, pairs, share)
    vocabulary, teachers = models.vocabulary, [teacher.config] if teacher else []
    limits = limits_of(*models.configs, *teachers, vocabulary=vocabulary)
    task_teacher = None
    if teacher and isinstance(config, DistillRunConfig) and config.has_task:
        task_teacher = open_teacher(teacher, config)
        data = open_task_data(config, task_teacher.published(), notes)
    else:
        config, data = open_data(config, splits, limits, teacher, share, notes)
    if scales:
        data = data.scaled(scales)
        notes.append("the text's size and its held-out rows are from a sample, and will differ")
    if teacher and isinstance(config, DistillRunConfig):
        config = with_student_schedule(config, teacher, models.configs, data, dp_size, device)
    config = with_schedule(config, models, data, resume, dp_size)
    config = with_team_settings(config, data)
    micro_batch = config.data.micro_batch_size(dp_size)
    if not config.has_task:
        data = with_held_out(data, config, splits, limits, micro_batch, notes)
    before_last_step = (config.schedule.max_steps - 1) * config.data.train_batch_size
    if task_teacher and before_last_step >= data.size:
        data = with_varied_rows(data, task_teacher)
    config = with_evaluations(config, data)
    if device.type != "cpu":
        config = with_snapshots(config, models, data, dp_size)
    notes += _idle_here(config, resume, team_size, device)
    if resume.snapshot:
        config = config.choosing(STORED.name, seed=resume.state.seed)

    running = [*models.configs, *(teachers if teacher and not teacher.cache else ())]
    narrowest = min(each.hidden_size for each in models.configs)
    spec = RunSpec(
        config=config,
        team_size=team_size,
        models=models,
        teacher=teacher,
        limits=limits,
        precision=choose_precision(config.precision.name, device, narrowest),
        execution=choose_execution(config, running, device, notes),
        data=data,
        resume=resume,
        on_target=once(share, lambda: reached_target(config, resume.state.step)),
        notes=notes,
    )
    check_unchanged(resume, spec.settings, unchosen, config.checkpoint)
    if resume.snapshot is None or resume.snapshot.run != config.checkpoint.output_dir:
        check_folder(
            config.checkpoint, {k: v for k, v in spec.settings.items() if k not in unchosen}
        )
    models.check_shapes(resume)
    if resume.snapshot is None and config.legacy.init_moments:
        share(lambda team: len(models.starting_state(config, resume, team)), config.job_teams)
    if config.distill.enabled and config.distill.burnin_steps >= spec.last_step:
        notes.append(
            f"--burnin_steps {config.distill.burnin_steps} outlasts this phase: none distils"
        )
    return spec


def reached_target(config: TrainConfig, step: int) -> bool:
    run, phase = config.checkpoint.output_dir, config.checkpoint.phase
    teams = config.job_teams if config.eval.target_mlm_accuracy else ()
    rows = (row for team in teams for row in rows_until(metrics_path(run, team), step))
    return any(row.get("phase") == phase and config.eval.reaches_target(row) for row in rows)


def _resume_point(config: TrainConfig, notes: list[str], share: Share) -> ResumePoint:
    def legacy(folder: Path, step: int | None) -> tuple[Snapshot, list[str]] | None:
        init, vocabulary = config.init, training_vocabulary(config.data)
        return LegacyResume(
            LegacyHints(init.config_file, vocabulary, untied=init.disable_weight_tying),
            config.checkpoint,
            config.distill,
            config.legacy.checkpoint_prefix,
            config.seed,
            config.data.train_batch_size,
            config.schedule.max_steps,
        ).find(folder, step)

    # What is still to be worked out from the data says nothing of who wrote a snapshot.
    chosen = {k: v for k, v in config.settings().items() if k in config.origins and v != "auto"}
    if config.schedule.epochs or config.schedule.max_tokens:
        chosen.update(epochs=config.schedule.epochs, max_tokens=config.schedule.max_tokens)
    record = RunRecord(chosen, config.as_json())
    return find_resume_point(config.checkpoint, record, config.job_teams, legacy, notes, share)


def _idle_here(
    config: TrainConfig, resume: ResumePoint, team_size: int, device: torch.device
) -> list[str]:
    notes = []
    if resume.state.seed != config.seed:
        notes += config.no_effect(f"the run began with seed {resume.state.seed}", "seed")
    if device.type == "cpu":
        notes += config.no_effect("the job runs on CPUs", "compile", "tf32", "deterministic")
    if config.num_teams < 3:
        notes += config.no_effect("there are only two teams", "diloco_reduce_scatter")
    if team_size == 1:
        notes += config.no_effect("each team has one rank", "fsdp")
    return notes

"""Everything that a job will use, worked out and checked before its first step."""

import zlib
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from codistill.checkpoint.changes import check_unchanged
from codistill.checkpoint.resume import ResumePoint, find_resume_point
from codistill.checkpoint.run_folder import check_folder
from codistill.checkpoint.snapshot import RunRecord, Snapshot
from codistill.compat.config import UNUSED
from codistill.compat.loading import LegacyHints
from codistill.compat.optimizers import import_apex
from codistill.compat.resume import LegacyResume
from codistill.config import TrainConfig
from codistill.data.hdf5 import Limits
from codistill.data.index import RowIndex
from codistill.data.loader import Samples
from codistill.data.masking import Masker
from codistill.data.rows import Rows
from codistill.data.shards import Reader, Shard, Summary, find_shards, training_vocabulary
from codistill.distributed.runtime import check_compiler
from codistill.distributed.startup import Share, alone
from codistill.eval.held_out import evaluation_shards, held_out_rows
from codistill.metrics.jsonl import metrics_path, rows_until
from codistill.metrics.tensorboard import import_tensorboard
from codistill.models.config import limits_of
from codistill.optim.precision import choose_precision
from codistill.teacher.cache import CachedSamples
from codistill.teacher.spec import TeacherSpec
from codistill.trainer.models import TeamModels
from codistill.trainer.teacher import choose_teacher
from codistill.utils.errors import InputError
from codistill.utils.options import values


@dataclass(frozen=True)
class RunSpec:
    config: TrainConfig
    team_size: int
    models: TeamModels
    teacher: TeacherSpec | None
    limits: Limits
    precision: str
    shards: list[Shard]
    summaries: list[Summary]
    masker: Masker | None
    held_out: list[Rows]
    resume: ResumePoint
    on_target: bool
    """Whether the run has already reached `--target_mlm_accuracy`."""
    notes: list[str]
    """What the user should know, though it does not stop the job."""

    @property
    def last_step(self) -> int:
        return self.resume.state.phase_start + self.config.schedule.max_steps

    @property
    def stop_step(self) -> int:
        """Where this job stops, which `--steps_this_run` may put before the phase's end."""
        if self.on_target:
            return self.resume.state.step
        early = self.config.checkpoint.steps_this_run
        start = self.resume.state.phase_start
        return self.last_step if early < 0 else min(self.last_step, start + early)

    @property
    def settings(self) -> dict:
        """What decides the run's course. The data is known by its contents, not by its path."""
        data = {
            "rows": sum(summary.rows for summary in self.summaries),
            "shards": len(self.shards),
            "checksum": zlib.crc32(repr([tuple(each) for each in self.summaries]).encode()),
        }
        inputs = {"data": data, "teacher": self.teacher and self.teacher.setting}
        return self.config.settings() | self.models.settings(self.config) | inputs

    @property
    def record(self) -> RunRecord:
        return RunRecord(self.settings, self.config.as_json())

    def samples(self) -> Samples:
        if self.teacher and self.teacher.cache:
            return CachedSamples(self.shards, self.limits, self.teacher.cache)
        return Samples(self.shards, self.summaries, self.limits, self.masker)


def build_run_spec(
    config: TrainConfig, world_size: int, device: torch.device, share: Share = alone
) -> RunSpec:
    """This writes nothing but the row index.

    With `share`, every rank calls it and they divide the reading.
    """
    unused = [f"--{name}" for name in UNUSED if getattr(config.legacy, name) is not None]
    notes = [f"{' '.join(unused)}: no effect"] * bool(unused)
    team_size = config.team_size(world_size)
    micro_batch = config.data.micro_batch_size(team_size)
    if config.optimizer.apex:
        import_apex()
    if config.runtime.compile:
        check_compiler(device)
    if config.metrics.tensorboard:
        import_tensorboard()
    splits = share(find_shards, [config.data.input_file])[0]
    resume = _resume_point(config, notes, share)

    teacher = None
    if config.teacher.enabled:
        teacher = share(lambda _: choose_teacher(config, device), [None])[0]
    models = TeamModels.choose(config, resume, teacher, notes)
    vocabulary = models.vocabulary
    limits = limits_of(*models.configs, *([teacher.config] if teacher else []))

    with closing(Reader(splits.training, limits)) as reader:
        summaries = _summaries(config.data.input_file, reader, share)
        filled = [index for index, summary in enumerate(summaries) if summary.rows]
        if not filled:
            raise InputError(
                f"no training rows in {config.data.input_file}; "
                "training shards have 'training' in their names"
            )
        notes += _copies(splits.training, summaries)
        masker = _masker(config, models, reader, filled[0])
        if teacher:
            teacher.check_rows(reader.block(filled[0], 0), config.data.input_file)
        if teacher and (stored := teacher.cache):
            share(lambda _: stored.check_covers(summaries, config.data.input_file), [None])
            stored.read(filled[0], 0, reader.block(filled[0], 0))
    if vocabulary and len(vocabulary) > models.vocab_size:
        raise InputError(
            f"the vocabulary has {len(vocabulary)} tokens, more than the model's vocab_size of "
            f"{models.vocab_size}; raise that, or leave it out of the config"
        )

    narrowest = min(each.hidden_size for each in models.configs)
    spec = RunSpec(
        config=config,
        team_size=team_size,
        models=models,
        teacher=teacher,
        limits=limits,
        precision=choose_precision(config.precision.name, device, narrowest),
        shards=splits.training,
        summaries=summaries,
        masker=masker,
        held_out=_held_out(config, models, splits.test, limits, micro_batch),
        resume=resume,
        on_target=share(lambda _: reached_target(config, resume.state.step), [None])[0],
        notes=notes,
    )
    check_unchanged(resume, spec.settings, config.checkpoint)
    if (
        resume.snapshot is None
        or resume.snapshot.folder.parent.parent != config.checkpoint.output_dir
    ):
        check_folder(config.checkpoint, spec.settings)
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

    record = RunRecord(config.settings(), config.as_json())
    return find_resume_point(config.checkpoint, record, config.job_teams, legacy, notes, share)


def _summaries(source: str, reader: Reader, share: Share) -> list[Summary]:
    """Only shards that are new or changed are opened."""

    @cache
    def index() -> RowIndex:  # Only the first rank calls this.
        return RowIndex(source, reader.shards, reader.limits)

    known = share(lambda _: index().recall(), [None])[0]
    unknown = [number for number, summary in enumerate(known) if summary is None]
    fresh = iter(share(reader.summary, unknown))
    summaries = [summary or next(fresh) for summary in known]
    if unknown:
        share(lambda _: index().remember(summaries), [None])
    return summaries


def _copies(shards: list[Shard], summaries: list[Summary]) -> list[str]:
    """A backup beside the shards is trained on like any other."""
    first: dict[Summary, Shard] = {}
    for shard, summary in zip(shards, summaries, strict=True):
        if summary.rows and (original := first.setdefault(summary, shard)) != shard:
            return [f"{shard} looks like a copy of {original}; both are used"]
    return []


def _masker(config: TrainConfig, models: TeamModels, reader: Reader, shard: int) -> Masker | None:
    if not config.data.dynamic_masking:
        return None
    if models.vocabulary:
        return Masker.from_vocabulary(models.vocabulary, config.data.whole_word_masking)
    if config.data.whole_word_masking:
        raise InputError("--whole_word_masking needs --vocab_file, to tell where words begin")
    return Masker.from_rows(reader.block(shard, 0), models.vocab_size)


def _held_out(
    config: TrainConfig, models: TeamModels, shards: list[Shard], limits: Limits, micro_batch: int
) -> list[Rows]:
    source = config.eval.eval_dir or config.data.input_file
    if config.eval.eval_dir:
        shards = evaluation_shards(source, models.vocabulary, config.data.input_file)
    size = config.eval.eval_batch_size or micro_batch
    batches = list(held_out_rows(shards, limits, config.eval.num_eval_examples, size))
    for flag in ("eval_steps", "eval_iter_samples", "target_mlm_accuracy"):
        if values(config)[flag] > 0 and not batches:
            raise InputError(
                f"--{flag} needs held-out rows, but {source} has none in shards with 'test' in "
                f"their names; give --eval_dir, or --{flag} 0"
            )
    return batches

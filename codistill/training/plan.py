"""Everything that a job will use, worked out and checked before its first step."""

import zlib
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import torch

from codistill.data.hdf5 import Limits
from codistill.data.index import RowIndex
from codistill.data.loader import Samples
from codistill.data.masking import Masker
from codistill.data.rows import Rows
from codistill.data.shards import Reader, Shard, Summary, find_shards
from codistill.errors import InputError
from codistill.training.evaluation import evaluation_shards, held_out_rows
from codistill.training.folder import check_folder
from codistill.training.job.sharing import Share, alone
from codistill.training.metrics import import_tensorboard, reached_target
from codistill.training.models import Models, limits_of
from codistill.training.optimizer import import_apex
from codistill.training.options import TrainOptions
from codistill.training.options.older import UNUSED
from codistill.training.precision import choose_precision
from codistill.training.snapshots.resume import Start, check_unchanged, find_start
from codistill.training.teacher.cache import CachedSamples
from codistill.training.teacher.choice import Teacher
from codistill.training.tuning import check_compiler


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    team_size: int
    models: Models
    teacher: Teacher | None
    limits: Limits
    precision: str
    shards: list[Shard]
    summaries: list[Summary]
    masker: Masker | None
    held_out: list[Rows]
    start: Start
    on_target: bool
    """Whether the run has already reached `--target_mlm_accuracy`."""
    notes: list[str]
    """What the user should know, though it does not stop the job."""

    @property
    def last_step(self) -> int:
        return self.start.position.phase_start + self.options.max_steps

    @property
    def stop_step(self) -> int:
        """Where this job stops, which `--steps_this_run` may put before the phase's end."""
        if self.on_target:
            return self.start.position.step
        early = self.options.steps_this_run
        start = self.start.position.phase_start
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
        return self.options.settings() | self.models.settings(self.options) | inputs

    def samples(self) -> Samples:
        if self.teacher and self.teacher.cache:
            return CachedSamples(self.shards, self.limits, self.teacher.cache)
        return Samples(self.shards, self.summaries, self.limits, self.masker)


def make_plan(
    options: TrainOptions, world_size: int, device: torch.device, share: Share = alone
) -> Plan:
    """This writes nothing but the row index.

    With `share`, every rank calls it and they divide the reading.
    """
    unused = [f"--{name}" for name in UNUSED if getattr(options, name) is not None]
    notes = [f"{' '.join(unused)}: no effect"] * bool(unused)
    team_size = options.team_size(world_size)
    micro_batch = _micro_batch(options, team_size)
    if options.apex:
        import_apex()
    if options.compile:
        check_compiler(device)
    if options.tensorboard:
        import_tensorboard()
    splits = share(find_shards, [options.input_file])[0]
    start = find_start(options, notes, share)

    teacher = None
    if options.has_teacher:
        teacher = share(lambda _: Teacher.choose(options, device), [None])[0]
    models = Models.choose(options, start, teacher, notes)
    vocabulary = models.vocabulary
    limits = limits_of(*models.configs, *([teacher.config] if teacher else []))

    with closing(Reader(splits.training, limits)) as reader:
        summaries = _summaries(options.input_file, reader, share)
        filled = [index for index, summary in enumerate(summaries) if summary.rows]
        if not filled:
            raise InputError(
                f"no training rows in {options.input_file}; "
                "training shards have 'training' in their names"
            )
        notes += _copies(splits.training, summaries)
        masker = _masker(options, models, reader, filled[0])
        if teacher:
            teacher.check_rows(reader.block(filled[0], 0), options.input_file)
        if teacher and (stored := teacher.cache):
            share(lambda _: stored.check_covers(summaries, options.input_file), [None])
            stored.read(filled[0], 0, reader.block(filled[0], 0))
    if vocabulary and len(vocabulary) > models.vocab_size:
        raise InputError(
            f"the vocabulary has {len(vocabulary)} tokens, more than the model's vocab_size of "
            f"{models.vocab_size}; raise that, or leave it out of the config"
        )

    narrowest = min(config.hidden_size for config in models.configs)
    plan = Plan(
        options=options,
        team_size=team_size,
        models=models,
        teacher=teacher,
        limits=limits,
        precision=choose_precision(options.precision, device, narrowest),
        shards=splits.training,
        summaries=summaries,
        masker=masker,
        held_out=_held_out(options, models, splits.test, limits, micro_batch),
        start=start,
        on_target=share(lambda _: reached_target(options, start.position.step), [None])[0],
        notes=notes,
    )
    check_unchanged(start, plan.settings, options)
    if start.snapshot is None or start.snapshot.folder.parent.parent != options.output_dir:
        check_folder(options, plan.settings)
    models.check_shapes(options, start)
    if start.snapshot is None and options.init_moments:
        share(lambda team: len(models.starting_state(options, start, team)), options.job_teams)
    if options.online_distillation != "none" and options.burnin_steps >= plan.last_step:
        notes.append(f"--burnin_steps {options.burnin_steps} outlasts this phase: none distils")
    return plan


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


def _micro_batch(options: TrainOptions, team_size: int) -> int:
    size, pieces = options.train_batch_size, options.gradient_accumulation_steps
    unit = team_size * pieces
    if size % unit:
        fits = " or ".join(str(n * unit) for n in (size // unit, size // unit + 1) if n)
        micro = f" × {pieces} --gradient_accumulation_steps" * (pieces > 1)
        raise InputError(
            f"--train_batch_size {size} does not divide among a team's {team_size} rank(s){micro}; "
            f"try {fits}"
        )
    return size // unit


def _masker(options: TrainOptions, models: Models, reader: Reader, shard: int) -> Masker | None:
    if not options.dynamic_masking:
        return None
    if models.vocabulary:
        return Masker.from_vocabulary(models.vocabulary, options.whole_word_masking)
    if options.whole_word_masking:
        raise InputError("--whole_word_masking needs --vocab_file, to tell where words begin")
    return Masker.from_rows(reader.block(shard, 0), models.vocab_size)


def _held_out(
    options: TrainOptions, models: Models, shards: list[Shard], limits: Limits, micro_batch: int
) -> list[Rows]:
    if options.eval_dir:
        shards = evaluation_shards(options.eval_dir, models.vocabulary, options.input_file)
    size = options.eval_batch_size or micro_batch
    batches = list(held_out_rows(shards, limits, options.num_eval_examples, size))
    for flag in ("eval_steps", "eval_iter_samples", "target_mlm_accuracy"):
        if getattr(options, flag) > 0 and not batches:
            raise InputError(
                f"--{flag} needs held-out rows, but {options.eval_dir or options.input_file} has "
                f"none in shards with 'test' in their names; give --eval_dir, or --{flag} 0"
            )
    return batches

"""The trained model from which a run starts, and what the run keeps of it untouched."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.resume import ResumePoint
from codistill.checkpoint.snapshot import snapshot_folders
from codistill.checkpoint.source import SourceFiles, Start
from codistill.compat.loading import LegacyHints
from codistill.config import TrainConfig
from codistill.config.distill import DistillRunConfig
from codistill.data.shards.reader import training_vocabulary
from codistill.distributed.startup import Share, once
from codistill.errors import InputError, abridged
from codistill.models.build import build_meta_model
from codistill.models.config import BertConfig
from codistill.options.presets import listed_paths
from codistill.spec.teacher import open_teacher
from codistill.students.layers import starting_layers, with_layers
from codistill.teacher.spec import TeacherSpec


def one_start(config: TrainConfig) -> bool:
    """Whether all teams start from the same weights. Unrelated ones cannot be averaged."""
    return bool(config.num_teams == 1 or config.distill.pull or config.diloco.every)


def initial_model(config: TrainConfig, team: int, teacher: TeacherSpec | None) -> SavedModel | None:
    """Of a run, its best team. Teams that only codistil must differ, so each takes its own."""
    if config.init.init_checkpoint:
        own = None if one_start(config) else team
        return _hints(config, team).open(config.init.init_checkpoint, own, any_team=True)
    if teacher and isinstance(config, DistillRunConfig):
        layers = starting_layers(teacher.config, config.students.shapes[team][0])
        return with_layers(open_teacher(teacher, config), layers)
    if teacher and config.teacher.init_teacher_layers:
        return _layers_of(open_teacher(teacher, config), config.teacher.init_teacher_layers)
    return None


def untrained_heads(
    config: TrainConfig, configs: Sequence[BertConfig], teacher: TeacherSpec | None
) -> set[str]:
    """The models' heads that none of this job's losses reaches."""
    untrained = set()
    for model in map(build_meta_model, set(configs)):
        trained = set(model.heads)
        if teacher and not config.teacher.task_weight:
            trained &= set(teacher.heads)
        untrained |= set(filter(None, map(model.head_of, model.state_dict()))) - trained
    return untrained


def new_source(
    config: TrainConfig,
    initial: Sequence[SavedModel | None],
    configs: Sequence[BertConfig],
    teacher: TeacherSpec | None,
    untrained: set[str],
    notes: list[str],
    share: Share,
) -> SourceFiles:
    """What a new run's snapshots will keep. No head is lost or made up unless the user asks."""
    starts = [each for team in config.job_teams if (each := initial[team])]
    losses = _what_is_lost(config, starts, teacher, "mlm" not in untrained)
    if losses and not config.init.new_head:
        raise InputError(losses[0])
    if config.init.new_head and not losses:
        notes.append("--new_head: no effect, since no head is missing or would be lost")
    found, weights = [], []
    for team, saved in zip(config.job_teams, starts, strict=False):
        saved = saved.without_task_head() if losses else saved
        if isinstance(config, DistillRunConfig):
            weights.append(_beside_student(saved, configs[team]))
            continue
        weights.append(_untouched(saved, configs[team], untrained))
        if saved.pick and config.init.init_checkpoint:
            found.append(f"team {team} starts from {saved}")
        found += _differences(saved, configs[team], weights[-1], untrained)
    notes += dict.fromkeys(found)
    digest = step = None
    if config.init.init_checkpoint:
        digest = once(share, lambda: starts[0].digest())
        step = starts[0].pick.step if starts[0].pick else None
    files = starts[0].source_files.files if starts else {}
    return SourceFiles(files, weights, Start(digest, step, sorted(untrained)))


def resumed_source(resume: ResumePoint, untrained: set[str]) -> SourceFiles:
    assert resume.snapshot is not None
    source = SourceFiles.read(resume.snapshot.folder)
    still = sorted(untrained.intersection(source.start.untrained_heads))
    weights = list(map(source.weights_of, resume.sources.values()))
    start = dataclasses.replace(source.start, untrained_heads=still)
    return SourceFiles(source.files, weights if any(weights) else [], start)


def start_name(config: TrainConfig, resume: ResumePoint, start: Start) -> str | None:
    """The run's own name for its `--init_checkpoint`, if this job's has the same weights."""
    assert resume.snapshot is not None
    name, earlier = config.init.init_checkpoint, resume.snapshot.settings.get("init_checkpoint")
    allowed = config.checkpoint.allowed_changes & {"init_checkpoint", "all"}
    if not name or not start.digest or resume.begins_phase or allowed:
        return name
    try:
        saved = _hints(config, config.job_teams[0]).open(
            name, prefer=lambda each: each.digest() == start.digest
        )
        if saved.digest() == start.digest:
            return earlier
    except InputError:  # The run has no more need of it, so it may be gone.
        return name
    if saved.pick and start.step:
        steps = snapshot_folders(saved.pick.choice.snapshot.run)
        if start.step not in steps and start.step < max(steps, default=0):
            return name  # That run has gone on, and has removed the snapshot.
    raise InputError(
        f"{resume.snapshot.folder} belongs to a run that started from other weights than "
        f"--init_checkpoint {name} has now. Use a new --output_dir, or go on from there with "
        "--allow_changes init_checkpoint"
    )


def _hints(config: TrainConfig, team: int) -> LegacyHints:
    files = listed_paths(config.init.config_file) if config.init.config_file else []
    return LegacyHints(
        files[team % len(files)] if files else None, training_vocabulary(config.data)
    )


def _what_is_lost(
    config: TrainConfig, starts: Sequence[SavedModel], teacher: TeacherSpec | None, trains_mlm: bool
) -> list[str]:
    """Each reason to stop, with what to use instead."""
    losses = []
    if teacher and teacher.task_head:
        losses.append(
            f"the teacher {teacher.origin} is {teacher.task_head}. A student would learn only from "
            "its encoder, and would not have that head. Use `codistill distill`, which keeps it, "
            "or a pretrained --teacher and then `codistill finetune`, or pass --new_head to go on "
            "without the head"
        )
    for saved in starts if config.init.init_checkpoint and trains_mlm else ():
        if "mlm" not in saved.lacking_heads:
            continue
        if saved.task_head:
            harm = f"It is {saved.task_head}, and that head would be lost"
        else:
            harm = "The embeddings that it gives would get worse"
        losses.append(
            f"{saved.origin} has no masked-LM head, so training would start one from random "
            f"weights and change the whole encoder to suit it. {harm}. Use `codistill finetune` "
            "to train it on labelled text, or an --init_checkpoint that has that head, such as "
            "the model that this one was made from. To train it all the same, pass --new_head"
        )
    return losses


def _untouched(saved: SavedModel, config: BertConfig, untrained: set[str]) -> dict[str, Tensor]:
    """The weights that the run leaves as they are. Layers that `config` cuts off are not kept."""
    model, before = build_meta_model(config), build_meta_model(saved.config)
    cut = {name for name in before.state_dict() if not before.head_of(name)}
    weights = {name: each for name, each in saved.left_over(config).items() if name not in cut}
    weights |= {k: v for k, v in saved.fitted(config).items() if model.head_of(k) in untrained}
    return {name: weight.contiguous().clone() for name, weight in weights.items()}


def _beside_student(start: SavedModel, student: BertConfig) -> dict[str, Tensor]:
    """A narrower embedder keeps a corner of its unused pooler, which transformers would miss."""
    kept = _untouched(start, start.config.without_next_sentence(), set())
    if (width := student.hidden_size) == start.config.hidden_size:
        return kept
    pooler = (name for name in kept if student.task and name.startswith("pooler."))
    return {name: kept[name][(slice(width),) * kept[name].ndim].clone() for name in pooler}


def _differences(
    saved: SavedModel, config: BertConfig, kept: dict[str, Tensor], untrained: set[str]
) -> list[str]:
    model, fitted = build_meta_model(config), saved.fitted(config)
    absent = (name for name in model.state_dict() if name not in fitted)
    notes = []
    if fresh := [name for name in absent if model.head_of(name) not in untrained]:
        notes.append(f"{saved.origin} lacks {abridged(fresh, 8)}, which start from random weights")
    if cut := [name for name in saved.left_over(config) if name not in kept]:
        notes.append(f"{saved.origin} holds weights that are not used: {abridged(cut, 8)}")
    if kept:
        notes.append(
            f"these weights are not trained, and are exported as they are: {abridged(kept)}"
        )
    return notes


def _layers_of(teacher: SavedModel, listed: str) -> SavedModel:
    """The teacher with only these layers, in this order."""
    depth, words = teacher.config.num_hidden_layers, [word.strip() for word in listed.split(",")]
    if not set(words) <= set(map(str, range(depth))):
        raise InputError(f"--init_teacher_layers {listed} must list layers from 0 to {depth - 1}")
    return with_layers(teacher, list(map(int, words)))

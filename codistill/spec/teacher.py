"""Building a job's teacher. This is the only branch on where the teacher runs."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup

from codistill.checkpoint.huggingface import match_weights
from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.resume import ResumePoint
from codistill.compat.loading import LegacyHints, refuse_config_file
from codistill.config import TrainConfig
from codistill.data.shards.reader import training_vocabulary
from codistill.distributed.watchdog import Watchdog
from codistill.errors import InputError, abridged
from codistill.losses import Divergence
from codistill.models.build import allocate
from codistill.models.config import BertConfig
from codistill.models.digest import fingerprint
from codistill.ops.replay import Replayed
from codistill.optim.precision import choose_precision
from codistill.parallel.replica import ParallelDims
from codistill.parallel.tensor_parallel import SharedBatchEmbedding, split_layers
from codistill.teacher.cache import Cache, cached_fingerprint
from codistill.teacher.pipeline import TeacherRank, receive
from codistill.teacher.source import Decoder, Outputs, Teacher, as_given, resized_decoder
from codistill.teacher.spec import TeacherSpec
from codistill.teacher.stage import Stage


def open_teacher(spec: TeacherSpec, config: TrainConfig) -> SavedModel:
    """The very model that `choose_teacher` chose."""
    saved = _hints(config).open(spec.origin, spec.team)
    return saved.with_task(spec.config.task) if spec.config.task else saved


def _hints(config: TrainConfig) -> LegacyHints:
    vocabulary = training_vocabulary(config.data)
    return LegacyHints(config.teacher.config_file, vocabulary, "--teacher_config_file")


def teacher_divergence(config: TrainConfig) -> Divergence:
    teacher, peers = config.teacher, config.distill
    # A run's record holds the peers' direction whether or not anyone chose it.
    typed = peers.loss if config.origin("distillation_loss").by_user else None
    return Divergence(
        peers.weight if teacher.weight is None else teacher.weight,
        teacher.temperature or peers.temperature,
        reverse=(teacher.loss or typed) == "kl_divergence",
    )


def choose_teacher(config: TrainConfig, resume: ResumePoint, device: torch.device) -> TeacherSpec:
    asked, spec = config.teacher, None
    if asked.model:
        earlier = cached_fingerprint(asked.cache) or _earlier_fingerprint(config, resume)
        saved = _hints(config).open(asked.model, prefer=has_fingerprint(earlier, config.has_task))
        if asked.config_file:
            refuse_config_file("--teacher_config_file", saved)
        spec, shards = describe_teacher(saved, config.has_task), config.parallel.layer_shards
        if not config.has_task:
            spec = dataclasses.replace(spec, task_head=_unused_head(saved, config))
        if asked.ranks > shards * (depth := saved.config.num_hidden_layers):
            each = f" can use, at {shards} ranks to a stage" * (shards > 1)
            raise InputError(
                f"--teacher_ranks {asked.ranks} is more than the teacher's {depth} layers{each}"
            )
    if asked.cache:
        if spec and not spec.heads:
            raise InputError(
                f"--teacher_cache holds only masked tokens, but {spec.origin} has no masked-LM "
                "head and teaches at all tokens; leave the flag out"
            )
        cache = Cache.open(asked.cache)
        cache.check_gives(teacher_divergence(config), asked.hidden_weight, config.data)
        spec = dataclasses.replace(spec or TeacherSpec.of_cache(cache), cache=cache)
        if spec.fingerprint != cache.fingerprint:
            raise InputError(
                f"{cache.folder} was made by another teacher ({cache.origin} as it was then) "
                f"than --teacher {asked.model}"
            )
    assert spec is not None
    wanted = asked.precision or config.precision.name
    precision = choose_precision(wanted, device, spec.config.hidden_size)
    # A teacher with no head has only its hidden states to teach with.
    weight = asked.hidden_weight or (0.0 if spec.heads else 1.0)
    return dataclasses.replace(spec, precision=precision, hidden_weight=weight)


def _unused_head(saved: SavedModel, config: TrainConfig) -> str | None:
    if saved.task_head:
        return str(saved.task_head)
    if (modules := saved.source_files.learnt_modules) and not config.teacher.init_teacher_layers:
        return f"a model that ends in {modules[-1]}"
    return None


def describe_teacher(saved: SavedModel, with_task: bool = False) -> TeacherSpec:
    if with_task:
        saved = saved.with_task(saved.own_task())
        lacking = match_weights(saved.weights, saved.config, saved.origin)[1]
        if saved.config.task and saved.config.task.kind == "embedding":
            lacking = [name for name in lacking if ".pooler." not in name]  # It reads none.
        if lacking:
            raise InputError(f"{saved.origin} lacks weights of its head: {abridged(lacking)}")
    if saved.config.unpadded:
        model = saved.blank(needs_head=False)
        weights = saved.stream(sorted(model.state_dict()), saved.config)
    else:  # It may have parts that were not saved.
        model = saved.model(needs_head=False)
        weights = iter(sorted(model.state_dict().items()))
    digest = fingerprint(weights, json.dumps(saved.config.to_json(), sort_keys=True))
    spec = TeacherSpec(saved.origin, saved.config, model.heads, saved.vocabulary, digest)
    team = saved.pick.team if saved.pick else None
    return dataclasses.replace(spec, team=team, description=str(saved))


def has_fingerprint(
    digest: str | None, with_task: bool = False
) -> Callable[[SavedModel], bool] | None:
    """For `open_model`, so that a job keeps its teacher when the teacher's run has gone on."""
    if not digest:
        return None
    return lambda saved: describe_teacher(saved, with_task).fingerprint == digest


def _earlier_fingerprint(config: TrainConfig, resume: ResumePoint) -> str | None:
    if not resume.snapshot or resume.begins_phase or "teacher" in config.checkpoint.allowed_changes:
        return None
    return (resume.snapshot.settings.get("teacher") or "").partition(",")[0]


def build_teacher_rank(
    spec: TeacherSpec,
    config: TrainConfig,
    tp_group: ProcessGroup | None,
    device: torch.device,
    watchdog: Watchdog,
    replays: bool,
) -> TeacherRank:
    """For one of the job's last ranks. It reads only its own part of its own layers."""
    saved, ranks, shards = (
        open_teacher(spec, config),
        config.teacher.ranks,
        config.parallel.layer_shards,
    )
    model, index = saved.blank(needs_head=False), dist.get_rank() - (dist.get_world_size() - ranks)
    stage = Stage(model, spec.precision, index // shards, ranks // shards, spec.gives_states)
    if tp_group:
        mesh = DeviceMesh.from_group(tp_group, device.type)
        model.use_vocab_embedding(SharedBatchEmbedding(mesh))
        split_layers(model, mesh)
    saved.load_into(allocate(model, device))
    return TeacherRank(stage, shards, device, watchdog, replays)


def build_teachers(
    spec: TeacherSpec, config: TrainConfig, dims: ParallelDims, students: Sequence[BertConfig]
) -> Iterator[Teacher]:
    """One for each of this rank's students. Only the first runs it, and passes its outputs on."""
    outputs, decoder = _source(spec, config, dims, students[0].vocab_size)
    for student in students:
        projection, has_head = None, "mlm" in spec.heads
        if spec.hidden_weight:
            widths = spec.config.hidden_size, student.hidden_size
            projection = nn.Parameter(torch.eye(*widths, device=dims.device))
        yield Teacher(outputs, decoder, dims.vocab_embedding, spec.precision, projection, has_head)
        outputs = as_given


def _source(
    spec: TeacherSpec, config: TrainConfig, dims: ParallelDims, classes: int
) -> tuple[Outputs, Decoder | None]:
    def placed(weight: Tensor, bias: Tensor | None = None) -> Decoder:
        fitted = resized_decoder(classes, weight, bias)
        tables = (dims.vocab_embedding.place(t) for t in fitted if t is not None)
        weight, *rest = (table.to(dims.device, torch.float32, copy=True) for table in tables)
        return weight, next(iter(rest), None)

    if spec.cache:
        arrays = {} if spec.cache.top_k else spec.cache.read_decoder()
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return as_given, placed(**tensors) if tensors else None
    saved, decoder = open_teacher(spec, config), None
    decodes = "mlm" in spec.heads and spec.config.unpadded
    if decodes and (config.teacher.ranks or classes != spec.config.vocab_size):
        table = "words.weight" if spec.config.tie_word_embeddings else "mlm.decoder.weight"
        decoder = placed(*dict(saved.stream([table, "mlm.bias"], spec.config)).values())
    if config.teacher.ranks:
        return lambda batches, _: receive(spec, batches, dims.layer_shards, dims.device), decoder
    model = saved.blank(needs_head=False)
    stage = Stage(model, spec.precision, states=spec.gives_states)
    saved.load_into(dims.place(model))
    if decodes and decoder is None:
        decoder = model.decoder
    predict = Replayed(stage.predict) if dims.replays else stage.predict
    return lambda batches, _: map(predict, batches), decoder

"""Building a job's teacher. This is the only branch on where the teacher runs."""

import dataclasses
import json
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup

from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.resume import ResumePoint
from codistill.compat.loading import LegacyHints, refuse_config_file
from codistill.config import TrainConfig
from codistill.data.shards.reader import training_vocabulary
from codistill.distributed.watchdog import Watchdog
from codistill.errors import InputError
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
from codistill.teacher.source import Decoder, Outputs, Teacher, resized_decoder
from codistill.teacher.spec import TeacherSpec
from codistill.teacher.stage import Stage


def open_teacher(spec: TeacherSpec, config: TrainConfig) -> SavedModel:
    """The very model that `choose_teacher` chose."""
    return _hints(config).open(spec.origin, spec.team)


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


def hidden_weight(config: TrainConfig, has_head: bool) -> float:
    """A teacher with no head has only its hidden states to teach with."""
    return config.teacher.hidden_weight or (0.0 if has_head else 1.0)


def choose_teacher(config: TrainConfig, resume: ResumePoint, device: torch.device) -> TeacherSpec:
    asked, spec = config.teacher, None
    if asked.model:
        earlier = cached_fingerprint(asked.cache) or _earlier_fingerprint(config, resume)
        saved = _hints(config).open(asked.model, prefer=has_fingerprint(earlier))
        if asked.config_file:
            refuse_config_file("--teacher_config_file", saved)
        spec, shards = describe_teacher(saved), config.parallel.layer_shards
        if saved.task_head:
            spec = dataclasses.replace(spec, task_head=str(saved.task_head))
        elif (modules := saved.source_files.learnt_modules) and not asked.init_teacher_layers:
            spec = dataclasses.replace(spec, task_head=f"a model that ends in {modules[-1]}")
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
    return dataclasses.replace(spec, precision=precision)


def describe_teacher(saved: SavedModel) -> TeacherSpec:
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


def has_fingerprint(digest: str | None) -> Callable[[SavedModel], bool] | None:
    """For `open_model`, so that a job keeps its teacher when the teacher's run has gone on."""
    return (lambda saved: describe_teacher(saved).fingerprint == digest) if digest else None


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
    stage = Stage(model, spec.precision, index // shards, ranks // shards)
    if tp_group:
        mesh = DeviceMesh.from_group(tp_group, device.type)
        model.use_vocab_embedding(SharedBatchEmbedding(mesh))
        split_layers(model, mesh)
    saved.load_into(allocate(model, device))
    return TeacherRank(stage, shards, device, watchdog, replays)


def build_teacher(
    spec: TeacherSpec, config: TrainConfig, dims: ParallelDims, student: BertConfig
) -> Teacher:
    projection, has_head = None, bool(spec.heads)
    if hidden_weight(config, has_head):
        widths = spec.config.hidden_size, student.hidden_size
        projection = nn.Parameter(torch.eye(*widths, device=dims.device))
    outputs, decoder = _source(spec, config, dims, student.vocab_size)
    return Teacher(outputs, decoder, dims.vocab_embedding, spec.precision, projection, has_head)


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
        return lambda _, cached: cached, placed(**tensors) if tensors else None
    saved, decoder = open_teacher(spec, config), None
    decodes = bool(spec.heads) and spec.config.unpadded
    if decodes and (config.teacher.ranks or classes != spec.config.vocab_size):
        table = "words.weight" if spec.config.tie_word_embeddings else "mlm.decoder.weight"
        decoder = placed(*dict(saved.stream([table, "mlm.bias"], spec.config)).values())
    if config.teacher.ranks:
        return lambda batches, _: receive(spec, batches, dims.layer_shards, dims.device), decoder
    stage = Stage(model := saved.blank(needs_head=False), spec.precision)
    saved.load_into(dims.place(model))
    if decodes and decoder is None:
        decoder = model.decoder
    predict = Replayed(stage.predict) if dims.replays else stage.predict
    return lambda batches, _: map(predict, batches), decoder

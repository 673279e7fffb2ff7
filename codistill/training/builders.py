"""From a config to the parts of a trainer. Each choice among methods is made here, once."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from codistill import Codistiller, SharedFolder
from codistill.checkpoint.snapshot import TrainState
from codistill.codistillation.config import DistillConfig
from codistill.compat.logs import legacy_sinks
from codistill.config import TrainConfig
from codistill.losses import Divergence, Logits, Term, head_loss
from codistill.losses.logits import shard_of
from codistill.metrics.console import ConsoleSink
from codistill.metrics.jsonl import JsonLinesSink
from codistill.metrics.sinks import MetricsSink
from codistill.metrics.status import StatusSink
from codistill.metrics.timers import Timers
from codistill.metrics.trackers import TrackerSink
from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.models.build import build_blank_model, parameter_count
from codistill.models.fallback import FallbackBert
from codistill.optim.ema import MovingAverage
from codistill.optim.optimizer import optimizer_class
from codistill.optim.parameters import Parameters
from codistill.optim.precision import DTYPES, LossScale
from codistill.optim.schedule import Schedule
from codistill.parallel.replica import ParallelDims, Replica
from codistill.spec.averaging import choose_averaging
from codistill.spec.models import TeamModels
from codistill.spec.run import RunSpec
from codistill.spec.teacher import build_teachers, teacher_divergence
from codistill.storage.store import Store
from codistill.sync.base import ParameterSync
from codistill.teacher.source import LargerModel, Teacher
from codistill.training.step import Distillation, TrainModule
from codistill.training.task_loss import TaskLoss


def hidden_matrices(model: Bert) -> list[str]:
    """The weights that map hidden states to hidden states, and not to or from a set of classes."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    linear = {m.weight for m in model.modules() if isinstance(m, nn.Linear)}
    outputs = {m.weight for name, m in model.named_modules() if name in ("mlm.decoder", "nsp")}
    if model.config.task:
        outputs |= {weight for name, weight in model.named_parameters() if model.head_of(name)}
    elif isinstance(model, FallbackBert):
        outputs.add(getattr(model.network.get_output_embeddings(), "weight", None))
    hidden = linear - tables - outputs
    return [name for name, weight in model.named_parameters() if weight in hidden]


def build_schedule(config: TrainConfig) -> Schedule:
    return Schedule.from_config(
        config.schedule, optimizer_class(config.optimizer.name).linear_decay
    )


def build_train_modules(spec: RunSpec, dims: ParallelDims) -> dict[int, TrainModule]:
    """By team, those that this rank trains, from the largest to the smallest."""
    config, configs, modules = spec.config, spec.models.configs, {}
    teams = sorted(config.teams_of(dims.teams.team), key=lambda n: -parameter_count(configs[n]))
    students = [configs[team] for team in teams]
    teachers = build_teachers(spec.teacher, config, dims, students) if spec.teacher else ()
    settings, larger = spec.resume.snapshot.settings if spec.resume.snapshot else None, None
    for team, teacher in zip_longest(teams, teachers):
        model = spec.models.starting(config, spec.resume, team, dims, spec.first_batches)
        parts = model, config, spec.models, dims, spec.precision, teacher, settings
        modules[team] = module = build_train_module(*parts, spec.data.labels, larger)
        if team != teams[-1]:
            module.has_smaller, larger = True, LargerModel(model, spec.precision)
    return modules


def build_train_module(
    model: Bert,
    config: TrainConfig,
    models: TeamModels,
    dims: ParallelDims,
    precision: str,
    teacher: Teacher | None = None,
    resumed_settings: dict[str, Any] | None = None,
    labels: np.ndarray | None = None,
    larger: LargerModel | None = None,
) -> TrainModule:
    """`model` is whole or already placed, and the same on every rank of the team."""
    dims.place(model).checkpoint_activations = config.runtime.checkpoint_activations
    extras = {f"tutor.{name}": w for name, w in teacher.weights.items()} if teacher else {}
    replica, timers = Replica(model, dims), Timers()
    parameters = own_parameters(model, dims, precision, extras)
    kind, decay = optimizer_class(config.optimizer.name), config.optimizer.ema_decay
    optimizer = kind(parameters, config.optimizer, dims.teams.team_group, precision)
    if not model.config.unpadded:  # Some of transformers' models have weights that nothing reads.
        optimizer.spare_unused_weights()
    average = MovingAverage(model, parameters, decay) if decay else None
    codistiller = build_codistiller(model, config, models, dims, precision, timers, average)

    peers = config.distill
    divergence = Divergence(
        peers.weight, peers.temperature, peers.reverse, drop_broken_targets=True
    )
    distillations = {
        "codistiller": Distillation(codistiller, divergence, models.heads, "peer_loss")
    }
    if larger:
        distillations["larger"] = Distillation(larger, divergence, models.heads, "peer_loss")
    if teacher:
        how, heads = teacher_divergence(config), model.heads if teacher.has_head else ()
        distillations["tutor"] = Distillation(teacher, how, heads, "teacher_loss")
    loss_weights = {f"{head}_loss": config.teacher.task_weight for head in model.heads}
    loss_weights |= {
        each.loss: each.divergence.weight for each in distillations.values() if each.heads
    }
    if teacher and teacher.weights and models.teacher:
        loss_weights["hidden_loss"] = models.teacher.hidden_weight
    task = None
    if shape := model.config.task:
        taught = teacher_divergence(config)
        task = TaskLoss(shape, labels, taught.temperature, dims.device)
        loss_weights |= {"teacher_loss": taught.weight} if teacher else {}
        if teacher and shape.kind not in ("classes", "tags"):
            model.eval()  # Dropout's noise would keep it from matching exact values.
        if labels is None:
            del loss_weights["task_loss"]

    return TrainModule(
        replica=replica,
        syncs=build_syncs(model, config, models, dims, resumed_settings or {}),
        optimizer=optimizer,
        average=average,
        loss_scale=LossScale.from_config(config.precision, precision).to(dims.device),
        precision=precision,
        loss_weights=loss_weights,
        distillations=distillations,
        codistiller=codistiller,
        teacher=teacher,
        timers=timers,
        task=task,
        larger=larger,
    )


def own_parameters(
    model: Bert, dims: ParallelDims, precision: str, extras: Mapping[str, Tensor] | None = None
) -> Parameters:
    """`extras` are trained beside the model. Only our layers on a GPU read lowered copies."""
    lowers = dims.device.type == "cuda" and model.config.unpadded
    weights = {**dict(model.named_parameters()), **(extras or {})}
    if any(weight.requires_grad for weight in weights.values()):
        weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
    return Parameters(weights, hidden_matrices(model), DTYPES[precision] if lowers else None)


def build_codistiller(
    model: Bert,
    config: TrainConfig,
    models: TeamModels,
    dims: ParallelDims,
    precision: str,
    timers: Timers,
    average: MovingAverage | None = None,
) -> Codistiller:
    owners: dict[nn.Module, Parameters] = {}

    def peer_model(team: int) -> Bert:
        peer = dims.place(build_blank_model(models.configs[team])).requires_grad_(False)
        owners[peer] = own_parameters(peer, dims, precision)
        return peer

    def forward(peer: nn.Module, batch: Batch) -> Any:
        with timers("peer"), owners[peer].lowered():
            return peer(batch)

    arguments = dataclasses.asdict(DistillConfig() if config.distill.family else config.distill)
    _, path, team = map(arguments.pop, ("num_teams", "folder", "team_index"))
    limits = {name: arguments.pop(name) for name in ("max_staleness", "max_peer_gap")}
    if path and config.distill.enabled:
        place = str(config.distill.folder), team, config.num_teams
        tag = _vocabulary_tag(models)
        arguments["folder"] = SharedFolder(*place, **limits, tag=tag, task_loss=_masked_lm_loss)
    if not config.distill.pull:  # A pull must compare the weights that it then moves.
        arguments["published"] = average
    return Codistiller(model, dims.teams, peer_model=peer_model, forward=forward, **arguments)


def _vocabulary_tag(models: TeamModels) -> str:
    tokens = "\n".join(models.vocabulary.tokens if models.vocabulary else ())
    return hashlib.sha256(tokens.encode()).hexdigest()


def _masked_lm_loss(outputs: Mapping[str, Logits], batch: Batch) -> Tensor:
    labels = shard_of(outputs["mlm"]).all_rows(batch.labels["mlm"])
    return head_loss(outputs["mlm"], [Term.of_labels(labels, 1.0)], 1.0).sums[0]


def build_syncs(
    model: Bert,
    config: TrainConfig,
    models: TeamModels,
    dims: ParallelDims,
    resumed: dict[str, Any],
) -> dict[str, ParameterSync]:
    if not (averaging := choose_averaging(config)):
        return {}
    return {averaging.prefix: averaging.build(model, dims.teams, resumed, _vocabulary_tag(models))}


def build_sinks(
    config: TrainConfig, team: int, state: TrainState, device: torch.device
) -> Sequence[MetricsSink]:
    run, first = config.checkpoint.output_dir, team == config.job_teams[0]
    steps = range(state.step, state.phase_start + config.schedule.max_steps)
    sinks: list[MetricsSink] = [
        JsonLinesSink(run, team, state.phase, state.step, not state.phase_step)
    ]
    for name in config.metrics.services:
        sinks.append(TrackerSink(name, run, team, config.as_json(), config.parallel.timeout))
    if folder := config.distill.folder:
        sinks.append(StatusSink(Store(folder), team, steps))
    if first:
        sinks += legacy_sinks(config.as_json(), build_schedule(config), state.phase_start)
    bar = first and not config.metrics.disable_progress_bar
    shown = team if config.num_teams > 1 else None
    return [*sinks, ConsoleSink(shown, state.phase, steps, device, bar)]

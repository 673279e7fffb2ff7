"""From a config to the parts of a trainer. Each choice among methods is made here, once."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from codistill import Codistiller, SharedFolder
from codistill.checkpoint.snapshot import TrainState
from codistill.compat.logs import legacy_sinks
from codistill.compat.optimizers import BertAdam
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
from codistill.models.build import build_blank_model
from codistill.models.fallback import FallbackBert
from codistill.optim.ema import MovingAverage
from codistill.optim.lamb import Lamb
from codistill.optim.muon import Muon
from codistill.optim.optimizer import Optimizer, OptimizerFactory
from codistill.optim.precision import LossScale
from codistill.optim.schedule import Schedule
from codistill.parallel.replica import ParallelDims, Replica
from codistill.spec.averaging import choose_averaging
from codistill.spec.models import TeamModels
from codistill.spec.teacher import hidden_weight, teacher_divergence
from codistill.storage.store import Store
from codistill.sync.base import ParameterSync
from codistill.teacher.source import Teacher
from codistill.training.step import Distillation, TrainModule


class OptimizerKind(NamedTuple):
    factory: OptimizerFactory
    linear_decay: bool
    """Each keeps the curve that it has in older BERT trainers."""
    orthogonalises: bool = False
    """Whether it treats the hidden matrices apart, and so also takes a `team` and a `dtype`."""


def _elementwise(optimizer: OptimizerFactory, **fixed: Any) -> OptimizerFactory:
    """For an optimizer that takes no norms, and so need not know how its weights are sharded."""
    return lambda groups, norms, **defaults: optimizer(groups, **fixed, **defaults)


OPTIMIZERS = {
    "lamb": OptimizerKind(Lamb, linear_decay=False),
    "adam": OptimizerKind(_elementwise(torch.optim.AdamW, fused=True), linear_decay=True),
    "muon": OptimizerKind(_elementwise(Muon), linear_decay=True, orthogonalises=True),
    "bert_lamb": OptimizerKind(partial(Lamb, always_trusts=True), linear_decay=False),
    "bert_adam": OptimizerKind(_elementwise(BertAdam), linear_decay=True),
}


def build_optimizer(
    weights: dict[str, Any],
    config: TrainConfig,
    team: Any = None,
    hidden: Sequence[str] = (),
    precision: str = "fp32",
) -> Optimizer:
    name = config.optimizer.name
    factory = OPTIMIZERS[name].factory
    if not OPTIMIZERS[name].orthogonalises:
        return Optimizer(weights, factory, config.optimizer, team)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    factory = partial(factory, team=team, dtype=dtype)
    return Optimizer(weights, factory, config.optimizer, team, hidden)


def hidden_matrices(model: Bert) -> list[str]:
    """The weights that map hidden states to hidden states, and not to or from a set of classes."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    linear = {m.weight for m in model.modules() if isinstance(m, nn.Linear)}
    outputs = {m.weight for name, m in model.named_modules() if name in ("mlm.decoder", "nsp")}
    if isinstance(model, FallbackBert):
        outputs.add(getattr(model.network.get_output_embeddings(), "weight", None))
    hidden = linear - tables - outputs
    return [name for name, weight in model.named_parameters() if weight in hidden]


def build_schedule(config: TrainConfig) -> Schedule:
    return Schedule.from_config(config.schedule, OPTIMIZERS[config.optimizer.name].linear_decay)


def build_train_module(
    model: Bert,
    config: TrainConfig,
    models: TeamModels,
    dims: ParallelDims,
    precision: str,
    teacher: Teacher | None = None,
    resumed_settings: dict[str, Any] | None = None,
) -> TrainModule:
    """`model` is whole or already placed, and the same on every rank of the team."""
    dims.place(model).checkpoint_activations = config.runtime.checkpoint_activations
    extras = {f"tutor.{name}": w for name, w in teacher.weights.items()} if teacher else {}
    replica, timers = Replica(model, dims, list(extras.values())), Timers()
    model.captured = captures(config, dims)
    decay = config.optimizer.ema_decay
    average = MovingAverage(model, decay) if decay else None
    codistiller = build_codistiller(model, config, models, dims, timers, average)

    peers = config.distill
    divergence = Divergence(
        peers.weight, peers.temperature, peers.reverse, drop_broken_targets=True
    )
    distillations = {
        "codistiller": Distillation(codistiller, divergence, models.heads, "peer_loss")
    }
    if teacher:
        how, heads = teacher_divergence(config), model.heads if teacher.has_head else ()
        distillations["tutor"] = Distillation(teacher, how, heads, "teacher_loss")
    loss_weights = {f"{head}_loss": config.teacher.task_weight for head in model.heads}
    loss_weights |= {
        each.loss: each.divergence.weight for each in distillations.values() if each.heads
    }
    if teacher and (weight := hidden_weight(config, teacher.has_head)):
        loss_weights["hidden_loss"] = weight

    weights = dict(model.named_parameters()) | extras
    return TrainModule(
        replica=replica,
        syncs=build_syncs(model, config, models, dims, resumed_settings or {}),
        optimizer=build_optimizer(
            weights, config, dims.teams.team_group, hidden_matrices(model), precision
        ),
        average=average,
        loss_scale=LossScale.from_config(config.precision, precision).to(dims.device),
        precision=precision,
        loss_weights=loss_weights,
        distillations=distillations,
        codistiller=codistiller,
        teacher=teacher,
        timers=timers,
    )


def captures(config: TrainConfig, dims: ParallelDims) -> bool:
    """A CUDA graph needs one shape, weights that stay in place, and one pass in a step."""
    data = config.data
    suited = data.fixed_shapes and data.gradient_accumulation_steps == 1 and not dims.sharded
    return dims.compiled and dims.device.type == "cuda" and suited


def build_codistiller(
    model: Bert,
    config: TrainConfig,
    models: TeamModels,
    dims: ParallelDims,
    timers: Timers,
    average: MovingAverage | None = None,
) -> Codistiller:
    def peer_model(team: int) -> Bert:
        return dims.place(build_blank_model(models.configs[team]))

    def forward(peer: nn.Module, batch: Batch) -> Any:
        with timers("peer"):
            return peer(batch)

    arguments = dataclasses.asdict(config.distill)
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

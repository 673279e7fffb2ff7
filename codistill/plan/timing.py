"""How long a job would take by each method. A step is timed here, or calculated for `--gpus`."""

import dataclasses
import statistics
import time
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch

from codistill.codistillation.config import DistillConfig
from codistill.codistillation.source import TargetSource
from codistill.config import TrainConfig
from codistill.data.loader import Request
from codistill.distributed.runtime import configure_runtime
from codistill.metrics.peaks import Card
from codistill.models.base import Bert
from codistill.models.build import build_model, parameter_count
from codistill.models.config import BertConfig
from codistill.ops import choose_ops
from codistill.parallel.replica import ParallelDims
from codistill.plan.sample import DataSample
from codistill.plan.traffic import Messages, team_traffic
from codistill.spec.run import RunSpec
from codistill.spec.teacher import build_teachers
from codistill.sync.config import DiLoCoConfig
from codistill.sync.diloco import all_reduce_bytes
from codistill.training.builders import build_train_module
from codistill.training.dataloader import Packer
from codistill.training.step import StepBatch
from codistill.training.trial import ALONE

_ROUNDS, _MOST_MICRO_BATCHES = 3, 2
_BACKWARD_SHARE = 2 / 3
# The MFU that planned hours assume, by the model's width: of an eager step, and of a compiled one.
# Release affe0b2 reached these on one H100, with modern-mini and modern-base.
_MFU = {256: (0.029, 0.052), 768: (0.165, 0.24)}
MFU_TOKENS = 32768
MFU_ORIGIN = f"from an earlier release on one H100, with {MFU_TOKENS:,} tokens in a micro-batch"


class StepTimes(NamedTuple):
    """In seconds."""

    alone: float
    peer: float
    """What each peer's predictions add."""


class _Mirror(TargetSource):
    """The model as its own peer, which costs what another would."""

    def __init__(self, model: Bert) -> None:
        self.model, self.runs = model, False

    @torch.no_grad()
    def targets(self, outputs: Any, inputs: Any) -> dict[str, list[Any]]:
        if not self.runs:
            return {}
        predictions = self.model.eval()(inputs)
        self.model.train()
        return {head: [predictions[head]] for head in outputs}

    def settle(self, inputs: Any, outputs: Any) -> bool:
        return self.runs

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {}

    def load_state_dict(self, state: Any) -> None:
        return


def assumed_mfu(spec: RunSpec, width: int) -> float:
    known = [each[spec.execution.compiled] for each in _MFU.values()]
    return float(np.interp(width, [0, *_MFU], [0, *known]))


def calculate_steps(spec: RunSpec, sample: DataSample, card: Card) -> StepTimes:
    """Those of the slowest team. A forward pass costs a third of a step."""

    def seconds(model: BertConfig) -> float:
        speed = spec.team_size * card.teraflops * 1e12 * assumed_mfu(spec, model.hidden_size)
        return sample.flops(model) / speed

    each = [seconds(spec.models.configs[team]) for team in spec.config.job_teams]
    own = sum(each) if spec.config.distill.family else max(each)
    forwards = own * spec.config.runtime.checkpoint_activations
    if spec.teacher and spec.runs_teacher:
        forwards += seconds(spec.teacher.config)
    return StepTimes(own + forwards / 3, max(map(seconds, spec.models.configs)) / 3)


def time_steps(spec: RunSpec, device: torch.device) -> StepTimes:
    """Train a new, unsharded model on one rank's share of a few batches."""
    config = dataclasses.replace(spec.config, distill=DistillConfig(), diloco=DiLoCoConfig())
    configure_runtime(config.runtime, device)
    dims = ParallelDims(ALONE, device, replays=spec.execution.replayed)
    choose_ops(device, spec.execution.ops(device))
    model, teacher = build_model(spec.models.configs[spec.config.job_teams[0]]), None
    if spec.teacher and spec.runs_teacher:
        (teacher,) = build_teachers(spec.teacher, config, dims, [model.config])
    parts = model, config, spec.models, dims, spec.precision, teacher
    module = build_train_module(*parts, labels=spec.data.labels)
    mirror = _Mirror(model)
    peers = module.distillations["codistiller"]._replace(source=mirror)
    module.distillations = {**module.distillations, "codistiller": peers}

    accumulation = config.data.gradient_accumulation_steps
    size, count = config.data.micro_batch_size(spec.dp_size), min(accumulation, _MOST_MICRO_BATCHES)
    with closing(spec.samples()):
        batches, *_ = dataclasses.replace(Packer.of(spec), count=count)(Request(0, 0, count * size))
    batch = StepBatch([each.to(device) for each in batches])

    def step(with_peer: bool) -> float:
        mirror.runs = with_peer
        start, before = time.perf_counter(), module.timers.seconds["optimizer"]
        module.step(batch, 0.0).grad_norm.item()  # This waits for the device.
        update = module.timers.seconds["optimizer"] - before
        return (time.perf_counter() - start - update) * accumulation / count + update

    step(with_peer=True)  # The first is slow.
    rounds = [(step(with_peer=False), step(with_peer=True)) for _ in range(_ROUNDS)]
    without, with_one = map(statistics.median, zip(*rounds, strict=True))
    return StepTimes(without, max(0.0, with_one - without))


def finishing_time(
    spec: RunSpec, method: TrainConfig, sample: DataSample, step: StepTimes, mbps: float
) -> float:
    """Seconds to the end of the phase, by this config's way of exchanging."""
    distill, start = method.distill, spec.resume.state.step
    peers = len(distill.peers_of(0, method.num_teams)) * distill.runs_peers
    distilled = spec.last_step - max(start, distill.burnin_steps + distill.steps_in_flight)
    pace = step.alone + peers * step.peer
    waits = sum(_waiting(each, pace, mbps) for each in team_traffic(spec, method, sample))
    return spec.steps_left * step.alone + max(0, distilled) * peers * step.peer + waits


def finishing_times(
    spec: RunSpec, sample: DataSample, step: StepTimes, mbps: float
) -> dict[str, float]:
    """By each method, fastest first, at the same batch a rank.

    A job of one team is taken to have half of its ranks on each side of the link.
    """
    config, steps, sides = spec.config, spec.steps_left, max(2, spec.config.num_teams)
    # The gradients are sent during the last micro-batch's backward pass.
    size = all_reduce_bytes(parameter_count(spec.models.configs[0]), sides)
    gradients = Messages(steps, size, _BACKWARD_SHARE / config.data.gradient_accumulation_steps)
    times = {"all-reduce, as one team": steps * step.alone + _waiting(gradients, step.alone, mbps)}
    for name, method in _methods(config, sides).items():
        times[name] = finishing_time(spec, method, sample, step, mbps)
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _waiting(messages: Messages, pace: float, mbps: float) -> float:
    travel = messages.size * 8 / (mbps * 1e6)
    return messages.times * max(0.0, travel - messages.steps_in_flight * pace)


def _methods(config: TrainConfig, sides: int) -> dict[str, TrainConfig]:
    """By the flags that choose them. They keep the job's burn-in and its intervals."""
    own, every = config.distill, config.diloco.every or config.distill.every
    apart = DistillConfig(num_teams=sides, burnin_steps=own.burnin_steps, every=own.every)
    others: dict[str, tuple[DistillConfig, dict[str, Any]]] = {
        "--online_distillation weights": (dataclasses.replace(apart, mode="original"), {}),
        "--online_distillation overlap": (dataclasses.replace(apart, mode="overlap"), {}),
        f"--diloco_steps {every}": (apart, {"every": every}),
        f"--diloco_steps {every} --diloco_bits 2": (apart, {"every": every, "bits": 2}),
    }
    methods = {"this job": config} if config.num_teams > 1 else {}
    return methods | {
        name: dataclasses.replace(config, distill=distill, diloco=DiLoCoConfig(**outer))
        for name, (distill, outer) in others.items()
    }

"""A rank's life: join the job, agree on the run's spec, and train."""

import dataclasses
import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from codistill.checkpoint.run_folder import locked
from codistill.checkpoint.snapshot import snapshot_name
from codistill.config import TrainConfig
from codistill.distributed.rendezvous import DistContext, init_distributed
from codistill.distributed.runtime import configure_runtime
from codistill.distributed.startup import among_ranks, barrier, gather
from codistill.distributed.teams import split_first, split_rest
from codistill.distributed.watchdog import Watchdog
from codistill.errors import InputError, abridged
from codistill.job.describe import describe
from codistill.job.exchange import joining_exchange
from codistill.job.final_model import check_export_place, export_once, exports, set_export_aside
from codistill.job.output import build_output
from codistill.job.text import prepare_on
from codistill.metrics.trackers import TrackerSink, unsent_rows
from codistill.ops import choose_ops
from codistill.options.fields import values
from codistill.plan.footprint import Machine
from codistill.plan.forecast import check_memory
from codistill.plan.micro_batch import with_micro_batch
from codistill.spec.execution import Execution
from codistill.spec.run import RunSpec, build_run_spec, reached_target
from codistill.spec.teacher import build_teacher_rank
from codistill.storage.copies import named_as
from codistill.training.dataloader import build_teacher_dataloader
from codistill.training.loop import Trainer
from codistill.training.trial import STEP_TOLERANCE, step_error

# The watchdog should time out first: its message says what every rank was waiting for.
_GROUP_TIMEOUT_MARGIN = 20
_STOPPED_STATUS = 143  # As a shell gives for SIGTERM.


def run_rank(config: TrainConfig) -> None:
    # The other ranks need not wait for the export.
    if (spec := _train(config)) and exports(config):
        export_once(spec)


def _train(config: TrainConfig) -> RunSpec | None:
    """Returns the spec on the first rank of a job that has finished its phase.

    A job that is told to stop exits here, so that no script takes its model for finished.
    """
    run, named = config.checkpoint.output_dir, config.checkpoint.output
    timeout = timedelta(seconds=config.parallel.timeout + _GROUP_TIMEOUT_MARGIN)
    context = init_distributed(run, timeout)
    configure_runtime(config.runtime, context.device)
    first = context.rank == 0
    with Watchdog(context, config.parallel.timeout) as watchdog, ExitStack() as stack:
        watchdog.waiting_for("the other ranks to start")
        _check_same("option", {f"--{k}": v for k, v in config.as_json().items() if k != "seed"})
        config = dataclasses.replace(config, seed=gather(config.seed)[0])
        students = config.team_size(context.world_size) * config.groups
        teams = split_first(students, config.groups, config.parallel.tensor_parallel_size, timeout)
        stage_group = split_rest(students, config.parallel.layer_shards, timeout)
        if first:
            with named_as(named, run):
                stack.enter_context(locked(run, config.distill.folder, config.distill.team_index))
        output = build_output(config, watchdog)
        output.open(stack)

        if first and exports(config):
            check_export_place(config)
        if config.data.text and not config.has_task:
            config = prepare_on(output.tenders, config, watchdog)
        watchdog.waiting_for("the shards and snapshots to be checked")
        with named_as(named, run):
            spec = build_run_spec(config, context.world_size, context.device, among_ranks)
        watchdog.waiting_for("the kernels to be compiled")
        spec = _agree(_with_checked_step(spec, context.device), context)
        machine = Machine.of(config, context.device)
        spec = with_micro_batch(spec, machine, agree=lambda own: max(gather(own)))
        choose_ops(context.device, spec.execution.ops(context.device))
        start = spec.resume.state
        if teams:
            check_memory(spec, context.device)
        if start.step >= spec.stop_step:
            if first:
                print(f"{named}: phase {start.phase} has reached step {start.step}")
            if teams and teams.team_rank == 0:
                watchdog.waiting_for("the trackers to take the rows that they lack")
                for team in config.teams_of(teams.team):
                    _update_trackers(config, team, start.step)
            output.finish()
            return spec if first and _finished(spec, start.step) else None
        if first:
            print(describe(spec, context.device.type).replace(str(run), str(named)), flush=True)
        output.claim(spec.record, start.step)
        if first and exports(config):
            set_export_aside(config)
        barrier()

        watchdog.waiting_for("the models to be built")
        if teams is None:
            assert spec.teacher is not None
            where = stage_group, context.device, watchdog, spec.execution.replayed
            teacher = build_teacher_rank(spec.teacher, config, *where)
            steps = stack.enter_context(closing(build_teacher_dataloader(spec, context.device)))
            work: Callable[[], Any] = partial(teacher.serve, steps)
        else:
            with joining_exchange(spec) if first else nullcontext():
                work = stack.enter_context(Trainer(spec, teams, context.device, watchdog)).train
        watchdog.begin_training(teams, start.step)
        barrier()
        end = work()
        watchdog.waiting_for("the other teams to finish")
        stopped = gather(first and end.step < spec.stop_step and not _finished(spec, end.step))[0]
        output.finish()
        stack.close()
        if first:
            saved = named / snapshot_name(end.step)
            more = "; the same command goes on from there" * (end.step < spec.stop_step)
            if reached_target(config, end.step):
                more = f", having reached an accuracy of {config.eval.target_mlm_accuracy:g}"
            wrote = end.step > start.step and not config.checkpoint.skip_checkpoint
            print(f"saved {saved}{more}" if wrote else f"stopped at step {end.step}", flush=True)
    if stopped:
        sys.exit(_STOPPED_STATUS)
    return spec if first and _finished(spec, end.step) else None


def _update_trackers(config: TrainConfig, team: int, step: int) -> None:
    run = config.checkpoint.output_dir
    for name in config.metrics.services:
        if unsent_rows(name, run, team):
            TrackerSink(name, run, team, config.as_json(), config.parallel.timeout).close(step)


def _finished(spec: RunSpec, step: int) -> bool:
    return step >= spec.last_step or reached_target(spec.config, step)


def _check_same(kind: str, values: dict[str, Any]) -> None:
    first, *others = gather(values)
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in first if theirs.get(name) != first[name]]
        if differing:
            details = (f"{name} is {first[name]} and {theirs.get(name)}" for name in differing)
            raise InputError(
                f"ranks 0 and {rank} were started with a different {kind}: {abridged(details)}; "
                "give every rank the same command and the same files"
            )


def _with_checked_step(spec: RunSpec, device: torch.device) -> RunSpec:
    """Kernels are compiled for whatever GPU and versions are here, so they must prove right."""
    if not spec.execution.compiled or spec.resume.state.step >= spec.stop_step:
        return spec
    flags = {name: values(spec.config)[name] for name in ("optimizer", "checkpoint_activations")}
    tokens = spec.config.data.train_batch_size // spec.dp_size * spec.data.max_length
    # A task's head has no kernels of its own.
    encoders = (dataclasses.replace(each, task=None) for each in spec.models.configs)
    for model in (each for each in dict.fromkeys(encoders) if each.unpadded):
        try:
            error = step_error(model, device, spec.precision, spec.execution, tokens, **flags)
            fault = f"was off by {error:.0%}" if error > STEP_TOLERANCE else None
        except Exception as failure:  # Triton's errors have no class in common.
            fault = f"failed with {failure!r:.200}"
        gc.collect()  # The trial holds its memory through cycles.
        if fault:
            note = f"the step runs eagerly, since a trial of the compiled one {fault}"
            return dataclasses.replace(spec, execution=Execution(), notes=[*spec.notes, note])
    return spec


def _agree(spec: RunSpec, context: DistContext) -> RunSpec:
    """Nodes may differ in their files and in their hardware."""
    _check_same("model", spec.settings["model"] | {"models": spec.settings["models"]})
    notes = spec.notes + context.notes(spec.team_size)
    precisions = set(gather(spec.precision))
    precision = spec.precision if len(precisions) == 1 else "fp32"
    execution = min(gather(spec.execution))  # Ranks that exchange rows must pad them alike.
    if execution != spec.execution:
        notes.append("the step runs eagerly, since another rank's must; `codistill check` says why")
    return dataclasses.replace(spec, precision=precision, execution=execution, notes=notes)

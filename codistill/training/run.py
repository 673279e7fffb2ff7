"""A rank's life: join the job, agree on a plan, and train."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from codistill.errors import InputError, abridged
from codistill.storage import await_file
from codistill.teams import split_first
from codistill.training.describe import describe
from codistill.training.folder import claim, locked
from codistill.training.job.monitor import Monitor
from codistill.training.job.rendezvous import Member, join
from codistill.training.job.sharing import among_ranks, barrier, gather
from codistill.training.memory import check_memory
from codistill.training.metrics import reached_target
from codistill.training.options import TrainOptions
from codistill.training.plan import Plan, make_plan
from codistill.training.snapshots.format import snapshot_folder
from codistill.training.teacher.pipeline import TeacherRank
from codistill.training.trainer import Trainer
from codistill.training.tuning import tune

# The monitor should time out first: its message says what every rank was waiting for.
_GROUP_TIMEOUT_MARGIN = 20


def run_rank(options: TrainOptions) -> None:
    timeout = timedelta(seconds=options.timeout + _GROUP_TIMEOUT_MARGIN)
    member = join(options.output_dir, timeout)
    tune(options, member.device)
    first = member.rank == 0
    with Monitor(member, options.timeout) as monitor, ExitStack() as stack:
        monitor.waiting_for("the other ranks to start")
        _check_same("option", {f"--{k}": v for k, v in options.as_json().items() if k != "seed"})
        options = dataclasses.replace(options, seed=gather(options.seed)[0])
        students = options.team_size(member.world_size) * len(options.job_teams)
        teams = split_first(students, len(options.job_teams), options.tensor_parallel_size, timeout)
        if first:
            stack.enter_context(locked(options))
        _check_shared(options, member)

        monitor.waiting_for("the shards and snapshots to be checked")
        plan = _agree(make_plan(options, member.world_size, member.device, among_ranks), member)
        start = plan.start.position
        if teams:
            check_memory(plan, member.device)
        if start.step >= plan.stop_step:
            if first:
                print(f"{options.output_dir}: phase {start.phase} has reached step {start.step}")
            return
        if first:
            print(describe(plan, member.device.type), flush=True)
            claim(options, plan.settings, start.step)
        barrier()

        monitor.waiting_for("the models to be built")
        if teams is None:
            work: Callable[[], Any] = TeacherRank(plan, member.device, monitor).serve
        else:
            work = stack.enter_context(Trainer(plan, teams, member.device, monitor)).train
        monitor.begin_training(teams, start.step)
        barrier()
        end = work()
        monitor.waiting_for("the other teams to finish")
        barrier()
        stack.close()
        if first:
            saved = snapshot_folder(options.output_dir, end.step)
            more = "; the same command goes on from there" * (end.step < plan.stop_step)
            if reached_target(options, end.step):
                more = f", having reached an accuracy of {options.target_mlm_accuracy:g}"
            wrote = end.step > start.step and not options.skip_checkpoint
            print(f"saved {saved}{more}" if wrote else f"stopped at step {end.step}", flush=True)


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


def _check_shared(options: TrainOptions, member: Member) -> None:
    probe = options.output_dir / f".job-{member.job_id}"
    if member.rank == 0:
        probe.touch()
    barrier()
    blind = [str(rank) for rank, seen in enumerate(gather(await_file(probe))) if not seen]
    if member.rank == 0:
        probe.unlink()
    if blind:
        raise InputError(
            f"rank(s) {abridged(blind)} do not see rank 0's --output_dir {options.output_dir}; "
            "put it on a file system that every node shares"
        )


def _agree(plan: Plan, member: Member) -> Plan:
    """Nodes may differ in their files and in their hardware."""
    _check_same("model", plan.settings["model"] | {"models": plan.settings["models"]})
    notes = plan.notes + member.notes(plan.team_size)
    precisions = set(gather(plan.precision))
    precision = plan.precision if len(precisions) == 1 else "fp32"
    return dataclasses.replace(plan, precision=precision, notes=notes)

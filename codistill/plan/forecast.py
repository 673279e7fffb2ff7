"""The estimates in words. What may not fit gets a warning, and what cannot is refused."""

import math
import shutil
from collections.abc import Iterator

import psutil
import torch

from codistill.errors import MEMORY_REMEDY, InputError
from codistill.metrics.peaks import Card
from codistill.plan import footprint, timing
from codistill.plan.footprint import Footprint, Machine, count_snapshots, footprints, peak_bytes
from codistill.plan.micro_batch import least_accumulation
from codistill.plan.sample import DataSample
from codistill.plan.traffic import team_traffic
from codistill.spec.run import RunSpec
from codistill.sync.diloco import all_reduce_bytes

_LEAST_PROCESS_BYTES = 100 << 20  # Less than any process that has imported torch.

Lines = Iterator[tuple[str, str]]


def forecast(spec: RunSpec, device: torch.device) -> Lines:
    """Each line's heading and text."""
    config, machine, sample = spec.config, Machine.of(spec.config, device), DataSample.read(spec)
    teams, mbps, step = footprints(spec, machine), config.link_mbps, None
    yield from _memory(spec, teams, machine)
    yield from _disk(spec, teams)
    yield from _traffic(spec, teams[0].count, sample)
    if config.card and spec.precision == "fp32":
        yield "time", "not calculated, since the cards' peaks are for half precision"
    elif config.card:
        step = timing.calculate_steps(spec, sample, config.card)
        yield from _hours(spec, sample, step, config.card)
    elif mbps and config.parallel.layer_shards > 1:
        yield "time", "not measured, since one process cannot time --tensor_parallel all"
    elif mbps and teams[0].memory(config.data.gradient_accumulation_steps)[1] > machine.capacity:
        yield "time", "not measured, since a step would not fit here"
    elif mbps:
        step = timing.time_steps(spec, device)
        alone, peer = map(_time, step)
        yield "step", f"{alone} on one rank here, and {peer} more for each peer (measured)"
    if step and mbps:
        yield "methods", f"calculated for the same steps at {mbps:,g} Mbit/s, the fastest first"
        for name, seconds in timing.finishing_times(spec, sample, step, mbps).items():
            yield "", f"{_time(seconds):>9}  {name}"
        yield "", "The methods do not learn equally from a step; `codistill compare` measures that."


def check_memory(spec: RunSpec, device: torch.device, local_ranks: int = 1) -> None:
    """Linux would grant the memory, and kill the job later. One that passes may still run out."""
    machine = Machine.of(spec.config, device)
    team = min(footprints(spec, machine), key=lambda each: each.held)
    on_host, needs = local_ranks * _LEAST_PROCESS_BYTES, {}
    if machine.is_cpu:
        on_host += max(1, local_ranks - spec.config.teacher.ranks) * round(team.held)
    else:
        needs["its GPU"] = team.held, machine.capacity
        on_host += round(team.saving_bytes) if count_snapshots(spec) else 0
    host = footprint.capacity(torch.device("cpu")) + psutil.swap_memory().total
    for place, (needed, total) in (needs | {"this machine": (on_host, host)}).items():
        if needed > total:
            raise InputError(
                f"{local_ranks:,} rank(s) with {team.count / 1e6:,.1f}M parameters need over "
                f"{needed / 2**30:,.1f} GiB, but {place} has {total / 2**30:,.1f}; {MEMORY_REMEDY}"
            )


def _memory(spec: RunSpec, teams: list[Footprint], machine: Machine) -> Lines:
    config, on_cpu, peak = spec.config, machine.is_cpu, peak_bytes(spec, machine)
    accumulation, has = config.data.gradient_accumulation_steps, _size(machine.capacity)
    first, others = max(team.memory(accumulation) for team in set(teams))
    if config.distill.family:
        first = others = peak_bytes(spec, machine._replace(ranks=1))(accumulation)
    place = "rank" if on_cpu else f"GPU of {has}"
    parts = [f"{_size(first)} at the peak on a team's first {place}"]
    parts += [f"{_size(others)} on each other"] * (spec.team_size > 1)
    if config.teacher.ranks:
        parts.append(f"{_size(teams[0].teacher_rank(accumulation))} on each of the teacher's")
    if not on_cpu and count_snapshots(spec):
        parts.append(f"{_size(teams[0].saving_bytes)} on its host for snapshots")
    yield "memory", f"{', '.join(parts)} (calculated)"
    if (total := peak(accumulation)) > machine.capacity:
        enough = least_accumulation(spec, machine)
        remedy = f"--gradient_accumulation_steps {enough} would fit, in {_size(peak(enough))}"
        if peak(enough) > machine.capacity:
            remedy = (
                "no --gradient_accumulation_steps is enough, so add --checkpoint_activations or "
                "--fsdp, or use more machines or a smaller model"
            )
        need = f"{machine.ranks:,} rank(s) need" if on_cpu else "a rank needs"
        place = "this machine" if on_cpu else "its GPU"
        yield "warning", f"{need} {_size(total)}, but {place} has {has}; {remedy}"


def _disk(spec: RunSpec, teams: list[Footprint]) -> Lines:
    saving, each = spec.config.checkpoint, sum(team.snapshot_bytes for team in teams)
    # An old one goes only once the new one is whole, and the one before a cooldown stays.
    kept = saving.keep + 1 + (spec.config.schedule.flat_steps is not None)
    if not (count := min(kept, count_snapshots(spec))):
        return
    held = f"{_size(count * each)} for the {count} held at once"
    yield "disk", f"{_size(each)} a snapshot, and {held} (calculated)"
    run = saving.output_dir.absolute()
    free = shutil.disk_usage(next(path for path in (run, *run.parents) if path.exists())).free
    if count * each > free and not spec.config.card:  # A planned job has another machine's disk.
        remedy = "lower --keep_n_most_recent_checkpoints, or choose another --output_dir"
        yield "warning", f"{saving.output_dir} has only {_size(free)} free; {remedy}"


def _traffic(spec: RunSpec, count: int, sample: DataSample) -> Lines:
    config, steps = spec.config, spec.steps_left
    if (
        spec.team_size > 1
        and config.parallel.tensor_parallel_size == 1
        and not config.parallel.fsdp
    ):
        each = _size(all_reduce_bytes(count, spec.team_size))
        yield "gradients", f"{each} a step from each rank, within its team (calculated)"
    gradients = _size(steps * all_reduce_bytes(count, max(2, config.num_teams)))
    link = f"one team; split between two sites, each would send {gradients} of gradients"
    if config.distill.family:
        return
    if config.num_teams > 1:
        sent = sum(each.times * each.size for each in team_traffic(spec, config, sample))
        link = f"{_size(sent)} from team {config.job_teams[0]} in {steps:,} steps; "
        link += f"all-reduce would send {gradients}"
    yield "link", f"{link} (calculated)"


def _hours(spec: RunSpec, sample: DataSample, step: timing.StepTimes, card: Card) -> Lines:
    config = spec.config
    hours = timing.finishing_time(spec, config, sample, step, config.link_mbps or math.inf) / 3600
    in_all = f"{hours * (config.parallel.num_ranks or 1):,.1f} GPU-hours"
    yield "time", f"{hours:,.2f} hours, or {in_all}, at {_time(step.alone)} a step (calculated)"
    mfu = timing.assumed_mfu(spec, max(each.hidden_size for each in spec.models.configs))
    yield (
        "",
        f"The MFU is an assumption: {mfu:.0%} of {card.teraflops:,} TFLOPS, {timing.MFU_ORIGIN}.",
    )
    left_out = "Waits within a team" if config.link_mbps else "Waits for the network"
    yield "", f"{left_out}, evaluations and snapshots are left out. Nothing was measured here."
    tokens = config.data.micro_batch_size(spec.dp_size) * spec.data.tokens_per_sample
    if tokens < timing.MFU_TOKENS / 4:
        yield "warning", f"a micro-batch has only {tokens:,.0f} tokens, so expect a lower MFU"


def _size(count: float) -> str:
    units = "B", "KiB", "MiB", "GiB", "TiB", "PiB"
    power = min(int(math.log(max(count, 1), 1024)), len(units) - 1)
    value = count / 1024**power
    return (
        f"{value:,.{0 if value >= 100 or not power else 1 if value >= 10 else 2}f} {units[power]}"
    )


def _time(seconds: float) -> str:
    for unit, length in {"days": 86400, "h": 3600, "min": 60, "s": 1}.items():
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{1000 * seconds:,.0f} ms"

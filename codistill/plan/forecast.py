"""The estimates in words. What may not fit gets a warning, and what cannot is refused."""

import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from codistill.errors import MEMORY_REMEDY, InputError
from codistill.models.build import parameter_count
from codistill.plan.footprint import Footprint, count_snapshots
from codistill.plan.sample import DataSample
from codistill.plan.timing import finishing_times, time_steps
from codistill.plan.traffic import team_traffic
from codistill.spec.run import RunSpec
from codistill.sync.diloco import all_reduce_bytes

_LEAST_PROCESS_BYTES = 100 << 20  # Less than any process that has imported torch.

Lines = Iterator[tuple[str, str]]


def forecast(spec: RunSpec, device: torch.device, local_ranks: int) -> Lines:
    """Each line's heading and text. On a CPU, `local_ranks` share this machine's memory."""
    teams = _footprints(spec, device)
    sample = teams[0].sample
    yield from _memory(spec, teams, device, local_ranks)
    yield from _disk(spec, teams)
    yield "link", _link(spec, sample)
    if not (mbps := spec.config.link_mbps):
        return
    if spec.config.parallel.layer_shards > 1:
        yield "time", "not measured, since one process cannot time --tensor_parallel all"
        return
    if teams[0].memory(spec.config.data.gradient_accumulation_steps).other_ranks > capacity(device):
        yield "time", "not measured, since a step would not fit here"
        return
    step = time_steps(spec, device)
    yield "step", f"{_time(step.alone)} on one rank here, and {_time(step.peer)} more for each peer"
    times = finishing_times(spec, sample, step, mbps)
    yield "time", f"calculated for the same steps at {mbps:,g} Mbit/s; the first finishes first"
    yield from (("", f"{_time(seconds):>9}  {name}") for name, seconds in times.items())
    yield "", "The methods do not learn equally from a step; `codistill compare` measures that."


def check_memory(spec: RunSpec, device: torch.device, local_ranks: int = 1) -> None:
    """Linux would grant the memory, and kill the job later. One that passes may still run out."""
    team = min(_footprints(spec, device), key=lambda each: each.least_bytes)
    on_host, needs = local_ranks * _LEAST_PROCESS_BYTES, {}
    if device.type == "cpu":
        on_host += max(1, local_ranks - spec.config.teacher.ranks) * round(team.least_bytes)
    else:
        needs["its GPU"] = team.least_bytes, capacity(device)
        on_host += round(team.saving_bytes) if count_snapshots(spec) else 0
    needs["this machine"] = on_host, capacity(torch.device("cpu")) + psutil.swap_memory().total
    for place, (needed, total) in needs.items():
        if needed > total:
            raise InputError(
                f"{local_ranks:,} rank(s) with {team.count / 1e6:,.1f}M parameters need over "
                f"{needed / 2**30:,.1f} GiB, but {place} has {total / 2**30:,.1f}; {MEMORY_REMEDY}"
            )


def _footprints(spec: RunSpec, device: torch.device) -> list[Footprint]:
    """One for each of the job's teams."""
    numbers = spec.config.job_teams
    if spec.models.differ:
        return [Footprint(spec, team, device) for team in numbers]
    return [Footprint(spec, numbers[0], device)] * len(numbers)


def capacity(device: torch.device) -> int:
    """The memory of this machine, or of its container, or of one of its GPUs."""
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _memory(spec: RunSpec, teams: list[Footprint], device: torch.device, local_ranks: int) -> Lines:
    config, on_cpu, available = spec.config, device.type == "cpu", capacity(device)
    accumulation = config.data.gradient_accumulation_steps
    first, others = max(team.memory(accumulation) for team in set(teams))
    parts = [f"{_size(first)} at the peak on a team's first {'rank' if on_cpu else 'GPU'}"]
    parts += [f"{_size(others)} on each other"] * (spec.team_size > 1)
    if config.teacher.ranks:
        parts.append(f"{_size(teams[0].teacher_rank(accumulation))} on each of the teacher's")
    if not on_cpu and count_snapshots(spec):
        parts.append(f"{_size(teams[0].saving_bytes)} on its host for snapshots")
    yield "memory", ", ".join(parts)

    def needed(accumulation: int) -> float:
        each = map({team: team.memory(accumulation) for team in set(teams)}.__getitem__, teams)
        ranks = [n for first, rest in each for n in (first, *[rest] * (spec.team_size - 1))]
        if config.teacher.ranks:
            ranks += [teams[0].teacher_rank(accumulation)] * config.teacher.ranks
        return sum(ranks[:local_ranks]) if on_cpu else max(ranks)

    if (total := needed(accumulation)) > available:
        rows = config.data.train_batch_size // spec.dp_size
        larger = [n for n in range(accumulation + 1, rows + 1) if rows % n == 0]
        enough = next((n for n in larger if needed(n) <= available), None)
        remedy = (
            f"--gradient_accumulation_steps {enough} would fit, in {_size(needed(enough))}"
            if enough
            else "no --gradient_accumulation_steps is enough, so add --checkpoint_activations or "
            "--fsdp, or use more machines or a smaller model"
        )
        need = f"{local_ranks:,} rank(s) need" if on_cpu else "a rank needs"
        place = "this machine" if on_cpu else "its GPU"
        yield "warning", f"{need} {_size(total)}, but {place} has {_size(available)}; {remedy}"


def _disk(spec: RunSpec, teams: list[Footprint]) -> Lines:
    saving, each = spec.config.checkpoint, sum(team.snapshot_bytes for team in teams)
    # An old one goes only once the new one is whole, and the one before a cooldown stays.
    kept = saving.keep + 1 + (spec.config.schedule.flat_steps is not None)
    if not (count := min(kept, count_snapshots(spec))):
        return
    yield (
        "disk",
        f"{_size(each)} a snapshot, and {_size(count * each)} for the {count} held at once",
    )
    run = saving.output_dir.absolute()
    free = shutil.disk_usage(next(path for path in (run, *run.parents) if path.exists())).free
    if count * each > free:
        remedy = "lower --keep_n_most_recent_checkpoints, or choose another --output_dir"
        yield "warning", f"{saving.output_dir} has only {_size(free)} free; {remedy}"


def _link(spec: RunSpec, sample: DataSample) -> str:
    config, steps = spec.config, max(0, spec.last_step - spec.resume.state.step)
    sent = sum(each.times * each.size for each in team_traffic(spec, config, sample))
    count = parameter_count(spec.models.configs[0])
    gradients = _size(steps * all_reduce_bytes(count, max(2, config.num_teams)))
    if config.num_teams == 1:
        return f"one team; split between two sites, each would send {gradients} of gradients"
    team = config.job_teams[0]
    return f"{_size(sent)} from team {team} in {steps:,} steps; all-reduce would send {gradients}"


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

"""`codistill check`: the kernels, the step and the collectives, on this job's devices."""

import platform
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from codistill import __version__
from codistill.distributed.collectives import stack_from_ranks
from codistill.distributed.environment import launched
from codistill.distributed.launch import launch_locally
from codistill.distributed.rendezvous import init_distributed
from codistill.distributed.startup import barrier, gather
from codistill.distributed.teams import accelerator
from codistill.errors import InputError
from codistill.metrics.peaks import peak_flops
from codistill.models.build import build_model
from codistill.models.config import BertConfig, read_config
from codistill.ops import best_ops, checks, choose_ops
from codistill.ops.cuda.ops import why_not_triton
from codistill.optim.precision import DTYPES, choose_precision
from codistill.options.presets import find_preset
from codistill.spec.execution import Execution
from codistill.training.trial import STEP_TOLERANCE, Trial, random_rows, step_error

_TIMEOUT = timedelta(minutes=5)
_VOCAB_SIZE, _STEPS, _RATE = 8192, 12, 1e-3
_LINK_BYTES = 1 << 26
_BASE_SIZE_BYTES = 30 << 30  # A GPU with so much memory has room for modern-base's batch.

Outcome = tuple[bool, str]
"""Whether a check passed, and what it measured."""


class Work(NamedTuple):
    preset: str
    size: int
    length: int


def check(num_ranks: int | None) -> None:
    me = launched()
    if me and num_ranks not in (None, me.world_size):
        raise InputError(f"--num_ranks is {num_ranks}, but the launcher started {me.world_size}")
    ranks = num_ranks or (1 if accelerator().type == "cpu" else torch.accelerator.device_count())
    if not me and ranks > 1:
        return launch_locally(["check"], ranks)
    context, failures = init_distributed(Path(), _TIMEOUT), 0
    say = partial(print, flush=True) if context.rank == 0 else lambda *_: None
    say(f"codistill {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    devices = gather(_describe(context.device))
    for each in dict.fromkeys(devices):
        say(f"{devices.count(each)} rank(s) on {each}")
    for name, run in _checks(context.device):
        outcomes = gather(_outcome(run))
        failed = [rank for rank, (passed, _) in enumerate(outcomes) if not passed]
        failures += bool(failed)
        # Where the ranks' texts differ, as their speeds do, the first's stands for all.
        text = f"rank {failed[0]}: {outcomes[failed[0]][1]}" if failed else outcomes[0][1]
        say(f"{'FAILED' if failed else 'ok':7}{name:36}{text}")
    say(f"{failures} check(s) failed" if failures else "Every check passed.")
    barrier()
    dist.destroy_process_group()
    if failures:
        sys.exit(1)


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        kernels = type(best_ops(device)).__name__
        return f"{device.type}, {torch.get_num_threads()} thread(s) each, with {kernels}"
    slow = f". Steps run eagerly, since {reason}" if (reason := why_not_triton(device)) else ""
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}{slow}"


def _checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    """Every rank gets the same list, so it suits the least able of them."""
    precision, ways = choose_precision("auto", device, 256), {"": Execution()}
    if not any(gather(why_not_triton(device))):
        ways = {", by default": Execution(True), ", --compile": Execution(True, True, True)}
    *_, fastest = ways.values()
    for case in checks.CASES:
        yield case, partial(_check_kernel, case, fastest, device, DTYPES[precision])
    yield "a classic model's steps", partial(_check_step, "mini", fastest, device, precision)
    for way, execution in ways.items():
        yield (
            f"a modern model's steps{way}",
            partial(_check_step, "modern-mini", execution, device, precision),
        )
    if dist.get_world_size() > 1:
        yield "collectives", partial(_check_collectives, device)
    works = [Work("modern-mini", 8 if device.type == "cpu" else 256, 128)]
    if all(gather(device.type == "cuda" and torch.cuda.mem_get_info()[1] > _BASE_SIZE_BYTES)):
        works.append(Work("modern-base", 64, 512))
    for work, (way, execution) in product(works, ways.items()):
        name = f"{work.preset}, {work.size} × {work.length}{way}"
        yield name, partial(_time, work, execution, device, precision)


def _outcome(run: Callable[[], Outcome]) -> Outcome:
    try:
        return run()
    except Exception as error:  # The other checks may still say what is wrong.
        return False, f"{type(error).__name__}: {error}"


def _check_kernel(
    case: str, execution: Execution, device: torch.device, dtype: torch.dtype
) -> Outcome:
    error, limit = (
        checks.error_of(case, execution.ops(device), device, dtype),
        checks.TOLERANCES[dtype],
    )
    return error <= limit, f"error {error:.1e}, of {limit:.0e} allowed"


def _model(preset: str) -> BertConfig:
    return read_config(find_preset(Path(preset), ".json", "model"), _VOCAB_SIZE)


def _check_step(preset: str, execution: Execution, device: torch.device, precision: str) -> Outcome:
    tokens = 0 if device.type == "cpu" else 256 * 128
    error = step_error(_model(preset), device, precision, execution, tokens)
    return (
        error <= STEP_TOLERANCE,
        f"error {error:.1e}, of {STEP_TOLERANCE:.0e} allowed, in {precision}",
    )


def _check_collectives(device: torch.device) -> Outcome:
    world, count = dist.group.WORLD, dist.get_world_size()
    assert world is not None
    own = torch.full((_LINK_BYTES // 4,), float(dist.get_rank()), device=device)
    right = stack_from_ranks(own[:1], world).flatten().tolist() == list(range(count))
    dist.broadcast(last := own[:1].clone(), count - 1, world)
    dist.all_reduce(total := own.clone(), group=world)
    right &= last.item() == count - 1 and bool((total == sum(range(count))).all())
    start = time.perf_counter()
    dist.all_reduce(own, group=world)
    own[0].item()  # This waits for the device.
    speed = 2 * (count - 1) / count * _LINK_BYTES / (time.perf_counter() - start)
    return right, f"{dist.get_backend_config(world)}, all-reduce at {speed / 1e9:.3g} GB/s a rank"


def _time(work: Work, execution: Execution, device: torch.device, precision: str) -> Outcome:
    choose_ops(device, execution.ops(device))
    trial = Trial(build_model(_model(work.preset)), device, precision, execution.replayed)
    batch = trial.batch(random_rows(0, work.size, work.length, _VOCAB_SIZE))

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        norms = [trial.module.step(batch, _RATE).grad_norm for _ in range(steps)]
        assert norms[-1].isfinite(), "the gradients are not finite"
        return time.perf_counter() - start

    warm_up, step = seconds(2), seconds(_STEPS) / _STEPS
    text = f"{work.size * work.length / step:,.0f} tokens/s a rank"
    if peak := peak_flops(device, precision):
        text += f", MFU {batch.flops / step / peak:.1%}"
    return True, f"{text}, after {warm_up:.1f} s of warm-up"

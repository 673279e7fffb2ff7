"""Speed and peak memory of a training step, against transformers and against its products alone.

The contestants get the same batches and take turns, step by step, so that all meet the same
noise. Each has its own process, so that its peak memory is its own. With one thread on a CPU, a
step's time is its CPU time, which leaves out what other programs take.
"""

import argparse
import importlib.util
import resource
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from contestants import CONTESTANTS, Setting
from work import Work

from codistill.distributed.teams import accelerator
from codistill.metrics.peaks import peak_flops
from codistill.models.batch import Batch
from codistill.models.flops import training_flops

WORKS = {
    "mini-128": Work("mini", batch_size=32, length=128, padding=0),
    "base-128": Work("base", batch_size=16, length=128, padding=0),
    "base-512": Work("base", batch_size=4, length=512, padding=0.5),
    "modern-128": Work("modern-mini", batch_size=32, length=128, padding=0),
}
GPU_WORKS = {
    "large-128": Work("large", batch_size=128, length=128, padding=0),
    "large-512": Work("large", batch_size=32, length=512, padding=0),
    "large-512-padded": Work("large", batch_size=64, length=512, padding=0.5),
    "modern-mini": Work("modern-mini", batch_size=256, length=128, padding=0, vocab_size=8192),
    "modern-base": Work("modern-base", batch_size=64, length=512, padding=0, vocab_size=8192),
}
OURS = ("ours", "replayed")
WARM_UP = 3


def clock() -> float:
    if accelerator().type != "cpu":
        torch.accelerator.synchronize()
    alone = accelerator().type == "cpu" and torch.get_num_threads() == 1
    return time.process_time() if alone else time.perf_counter()


def serve(pipe: Connection, name: str, rank: int, meeting: Path, setting: Setting) -> None:
    """Run a step for each seed that arrives and answer with its time; at None, with the peak."""
    device = accelerator()
    if name in OURS:
        ranks = 1 + setting.codistilling
        dist.init_process_group("gloo", f"file://{meeting / name}", rank=rank, world_size=ranks)
    step = CONTESTANTS["ours" if rank else name](setting, device)
    while (seed := pipe.recv()) is not None:
        work = step(setting.work.rows(seed))
        start = clock()
        work()
        pipe.send(clock() - start)
    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send(host_peak if device.type == "cpu" else torch.accelerator.max_memory_allocated())
    if dist.is_initialized():
        dist.destroy_process_group()


def ask(question: int | None, *pipes: Connection) -> float:
    """All work at once. Returns the first one's answer."""
    for pipe in pipes:
        pipe.send(question)
    answers = [pipe.recv() for pipe in pipes]
    return answers[0]


def compare(setting: Setting, names: Sequence[str], seeds: range, meeting: Path) -> list[str]:
    """The steps before `seeds` are the warm-up."""

    def start(name: str, rank: int = 0) -> Connection:
        near, far = get_context("spawn").Pipe()
        arguments = far, name, rank, meeting, setting
        get_context("spawn").Process(target=serve, args=arguments, daemon=True).start()
        return near

    pipes = [start(name) for name in names]
    # The other team joins the first step's swap, and then leaves the machine.
    peers = [start(name, 1) for name in names if name in OURS and setting.codistilling]
    for peer in peers:
        peer.send(0)
        peer.send(None)
    for seed in range(seeds.start):
        ask(seed, *pipes)
    own, *others = zip(*([ask(seed, pipe) for pipe in pipes] for seed in seeds), strict=True)
    tokens = [setting.work.rows(seed).lengths.sum() for seed in seeds]
    cells = [f"{statistics.median(n / t for n, t in zip(tokens, own, strict=True)):,.0f}"]
    if peak := peak_flops(accelerator(), setting.precision):
        work = setting.work
        flops = [training_flops(work.config, Batch.pack(*work.rows(seed))) for seed in seeds]
        cells[0] += f", MFU {sum(flops) / sum(own) / peak:.1%}"
    for name, times in zip(names[1:], others, strict=True):
        ratios = [theirs / ours for ours, theirs in zip(own, times, strict=True)]
        cells.append(spread(ratios, "{:.0%}" if name == "limit" else "{:.2f}×"))
    peaks = {name: ask(None, pipe) / 2**30 for name, pipe in zip(names, pipes, strict=True)}
    return [*cells, " / ".join(f"{peaks[name]:.1f}" for name in names if name != "limit")]


def spread(ratios: Sequence[float], form: str) -> str:
    """The median, and the quartiles."""
    low, middle, high = (form.format(q) for q in statistics.quantiles(ratios, method="inclusive"))
    return f"{middle} ({low.rstrip('×%')} to {high.rstrip('×%')})"


def main() -> None:
    on_gpu = accelerator().type != "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--work", nargs="+", choices=WORKS | GPU_WORKS, default=GPU_WORKS if on_gpu else WORKS)
    add("--mode", nargs="+", choices=["none", "original"], default=["none", "original"])
    add("--precision", choices=["fp32", "bf16"], default="bf16" if on_gpu else "fp32")
    add("--steps", type=int, default=21 if on_gpu else 7, help="timed steps for each contestant")
    add("--warm_up", type=int, default=WARM_UP, help="steps before those")
    flash = on_gpu and importlib.util.find_spec("flash_attn") is not None
    everyone = ["replayed"] * on_gpu + ["ours", "stock", "strongest", *["flash"] * flash, "limit"]
    about = "each one's time is given as a multiple of the first's"
    add("--contestants", nargs="+", choices=CONTESTANTS, default=everyone, help=about)
    options = parser.parse_args()
    first, *others = options.contestants
    seeds = range(options.warm_up, options.warm_up + options.steps)
    print(f"{options.precision} on {accelerator().type}, {torch.get_num_threads()} threads\n")
    print("|", " | ".join(["Work", "Mode", f"Tokens/s, {first}", *others, "Peak GiB"]), "|")
    print("|---" * (len(others) + 4) + "|")
    for name, mode in product(options.work, options.mode):
        setting = Setting((WORKS | GPU_WORKS)[name], mode != "none", options.precision)
        with tempfile.TemporaryDirectory() as meeting:
            cells = compare(setting, options.contestants, seeds, Path(meeting))
        print("|", " | ".join([name, mode, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()

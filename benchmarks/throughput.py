"""Real tokens a second and peak memory of a training step, against stock transformers.

The contestants get the same batches and take turns, step by step, so that both meet the same
noise. Each has its own process, so that its peak memory is its own.
"""

import argparse
import resource
import statistics
import tempfile
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import contestants
import torch
import torch.distributed as dist
from contestants import Work

from codistill.teams import accelerator

WORKS = {
    "mini-128": Work("mini", batch_size=32, length=128, padding=0),
    "base-128": Work("base", batch_size=16, length=128, padding=0),
    "base-512": Work("base", batch_size=4, length=512, padding=0.5),
}
WARM_UP = 2


def serve(pipe: Connection, name: str, rank: int, meeting: Path, *setting: object) -> None:
    """Run a step for each seed that arrives and answer with its time; at None, with the peak."""
    work, codistilling, _ = setting
    assert isinstance(work, Work)
    device = accelerator()
    if name == "ours":
        ranks = 2 if codistilling else 1
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    step = getattr(contestants, name)(*setting, device)
    while (seed := pipe.recv()) is not None:
        rows, start = work.rows(seed), time.perf_counter()
        step(rows)
        if device.type != "cpu":
            torch.accelerator.synchronize()
        pipe.send(time.perf_counter() - start)
    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send(host_peak if device.type == "cpu" else torch.accelerator.max_memory_allocated())
    if dist.is_initialized():
        dist.destroy_process_group()


def compare(work: Work, codistilling: bool, precision: str, steps: int, meeting: Path) -> str:
    def start(name: str, rank: int = 0) -> Connection:
        near, far = get_context("spawn").Pipe()
        arguments = far, name, rank, meeting, work, codistilling, precision
        get_context("spawn").Process(target=serve, args=arguments, daemon=True).start()
        return near

    def ask(pipe: Connection, question: int | None) -> float:
        pipe.send(question)
        return pipe.recv()

    pipes = start("ours"), start("stock")
    if codistilling:  # The other team joins the first step's swap, and then leaves the machine.
        peer = start("ours", rank=1)
        peer.send(0)
        ask(pipes[0], 0)
        peer.recv()
        ask(peer, None)
    speeds = [
        [int(work.rows(seed).lengths.sum()) / ask(pipe, seed) for pipe in pipes]
        for seed in range(WARM_UP + steps)
    ][WARM_UP:]
    ours, stock = (statistics.median(column) for column in zip(*speeds, strict=True))
    ratios = [a / b for a, b in speeds]
    our_peak, stock_peak = (ask(pipe, None) / 2**20 for pipe in pipes)
    return (
        f"{ours:,.0f} | {stock:,.0f} | "
        f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}) | "
        f"{our_peak:,.0f} | {stock_peak:,.0f} | {our_peak / stock_peak:.2f}×"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--mode", nargs="+", choices=["none", "original"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=3, help="timed steps for each contestant")
    options = parser.parse_args()
    print(f"{options.precision} on {accelerator().type}, {torch.get_num_threads()} threads\n")
    print("| Work | Mode | Tokens/s | Stock | Ratio (range) | Peak MiB | Stock | Ratio |")
    print("|---" * 8 + "|")
    for name in options.work:
        for mode in options.mode or ["none", "original"]:
            with tempfile.TemporaryDirectory() as scratch:
                setting = WORKS[name], mode != "none", options.precision
                result = compare(*setting, options.steps, Path(scratch, "meeting"))
            print(f"| {name} | {mode} | {result} |", flush=True)


if __name__ == "__main__":
    main()

"""The vocabulary-sharded loss, against gathering the logits and against five all-reduces.

    torchrun --standalone --nproc-per-node 2 benchmarks/sharded_loss.py

Each contestant makes a forward and a backward pass, and all must give the same gradients. Memory
is the rise in the process's peak resident size, and bytes are the loopback device's count.
"""

import argparse
import ctypes
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import codistill
from codistill.distributed.host import reuse_freed_memory

STUDENT_WIDTH, TEACHER_WIDTH = 256, 768
WORKS = {30_522: 1024, 250_002: 512}  # The rows for each vocabulary.
FLOOR = "the products alone"

Loss = Callable[[], Tensor]


def gathered(student: Tensor, teacher: Tensor) -> Tensor:
    """As Megatron gathers: a rank keeps its own columns of the gradient, and sends none."""

    def whole(own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own.detach())
        parts[dist.get_rank()] = own
        return torch.cat(parts, 1)

    logs = whole(student).log_softmax(1), whole(teacher).log_softmax(1)
    return F.kl_div(*logs, log_target=True, reduction="batchmean")


def five_all_reduces(student: Tensor, teacher: Tensor) -> Tensor:
    """A maximum and a sum for each side, and then the loss."""

    def log_softmax(logits: Tensor) -> Tensor:
        peak = logits.detach().amax(1, keepdim=True)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        shifted = logits - peak
        return shifted - with_summed_gradient(summed(shifted.exp().sum(1, keepdim=True))).log()

    logs = log_softmax(student), log_softmax(teacher)
    return summed(F.kl_div(*logs, log_target=True, reduction="batchmean"))


def summed(own: Tensor) -> Tensor:
    total = own.detach().clone()
    dist.all_reduce(total)
    return total + (own - own.detach())


def with_summed_gradient(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(summed)
    return tensor


def ours(student: Tensor, teacher: Tensor) -> Tensor:
    return codistill.kd_loss(student, teacher, group=dist.group.WORLD)


RIVALS = {"gather": gathered, "five all-reduces": five_all_reduces}


def from_logits(rows: int, columns: int) -> tuple[list[Tensor], dict[str, Loss]]:
    student, teacher = torch.randn(rows, columns, requires_grad=True), torch.randn(rows, columns)
    losses = RIVALS | {"kd_loss": ours}
    return [student], {name: partial(loss, student, teacher) for name, loss in losses.items()}


def from_states(rows: int, columns: int) -> tuple[list[Tensor], dict[str, Loss]]:
    def side(width: int) -> list[Tensor]:
        hidden = torch.randn(rows, width, generator=torch.Generator().manual_seed(width))
        return [hidden, torch.randn(columns, width) / width**0.5, torch.randn(columns)]

    student, teacher = [t.requires_grad_() for t in side(STUDENT_WIDTH)], side(TEACHER_WIDTH)

    def unfused(loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return loss(F.linear(with_summed_gradient(student[0]), *student[1:]), F.linear(*teacher))

    def fused() -> Tensor:
        return codistill.fused_kd_loss(
            student[0],
            student[1],
            teacher[0],
            teacher[1],
            student_bias=student[2],
            teacher_bias=teacher[2],
            group=dist.group.WORLD,
        )

    rivals: dict[str, Loss] = {name: partial(unfused, loss) for name, loss in RIVALS.items()}
    upstream = torch.randn(rows, columns)
    products = partial(unfused, lambda own, theirs: own.flatten().dot(upstream.flatten()))
    return student, rivals | {"fused_kd_loss": fused, FLOOR: products}


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def loopback_bytes() -> int:
    dist.barrier()
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def compare(leaves: list[Tensor], losses: dict[str, Loss], rounds: int) -> list[str]:
    costs, expected = {}, None
    for name, loss in losses.items():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        memory, sent = resident("VmRSS"), loopback_bytes()
        gradients = torch.autograd.grad(loss(), leaves)
        costs[name] = resident("VmHWM") - memory, (loopback_bytes() - sent) / dist.get_world_size()
        expected = expected or gradients
        if name != FLOOR:
            torch.testing.assert_close(gradients, expected, atol=1e-6, rtol=1e-3)
        del gradients
    times: dict[str, list[float]] = {name: [] for name in losses}
    for _ in range(1 + rounds):
        for name, loss in losses.items():
            dist.barrier()
            start = time.perf_counter()
            torch.autograd.grad(loss(), leaves)
            times[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(each[1:]) for name, each in times.items()}
    return [
        f"{name} | {1000 * seconds[name]:,.0f} | {seconds['gather'] / seconds[name]:.1f}× | "
        f"{memory / 2**20:,.0f} | {memory / costs['gather'][0]:.2f}× | {sent / 1e3:,.0f}"
        for name, (memory, sent) in costs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    reuse_freed_memory()
    show = partial(print, flush=True) if dist.get_rank() == 0 else str
    show("| Rows × vocabulary | From | Loss | ms | Speed | Peak MiB | Memory | KB sent |")
    show("|---" * 8 + "|")
    for vocabulary, rows in WORKS.items():
        for start, make in {"logits": from_logits, "states": from_states}.items():
            for result in compare(*make(rows, vocabulary // dist.get_world_size()), rounds):
                show(f"| {rows:,} × {vocabulary:,} | {start} | {result} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

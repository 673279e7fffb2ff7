"""What each kind of codistillation adds to a plain step, where the link costs nothing.

Two teams of one rank take turns at each mode. Start them with `torchrun --nproc-per-node 2`.
"""

import argparse
import time
from typing import Any

import torch
import torch.distributed as dist
from throughput import GPU_WORKS, WARM_UP, WORKS, spread
from work import RATE, train_module_for

from codistill.distributed.teams import accelerator
from codistill.models.batch import Batch
from codistill.trainer.train_module import StepBatch

MODES: dict[str, dict[str, Any]] = {
    "none": {"num_teams": 2},
    "original": {"online_distillation": "original", "distillation_steps": 1 << 30},
    "topk": {"online_distillation": "logit", "logit_payload": "topk"},
    "sampled": {"online_distillation": "logit", "logit_payload": "sampled"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS | GPU_WORKS, default="mini-128")
    parser.add_argument("--batch_size", type=int, help="(default: the work's)")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    work, device = (WORKS | GPU_WORKS)[options.work], accelerator()
    work = work._replace(batch_size=options.batch_size or work.batch_size)
    train_modules = {
        m: train_module_for(work, options.precision, device, **MODES[m]) for m in MODES
    }
    ratios: dict[str, list[float]] = {mode: [] for mode in MODES}
    for seed in range(WARM_UP + options.steps):
        batch, seconds = Batch.pack(*work.rows(seed)).to(device), {}
        for mode, train_module in train_modules.items():
            dist.barrier()
            start = time.perf_counter()
            train_module.step(StepBatch([batch]), RATE).losses.cpu()
            dist.all_reduce(torch.zeros(1))  # A step is over when the slower team's is.
            seconds[mode] = time.perf_counter() - start
            ratios[mode].append(seconds[mode] / seconds["none"])
    if dist.get_rank() == 0:
        for mode in list(MODES)[1:]:
            print(f"{mode}: {spread(ratios[mode][WARM_UP:], '{:.2f}×')}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

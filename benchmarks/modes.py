"""What each kind of codistillation adds to a plain step, where the link costs nothing.

Two teams of one rank take turns at each mode. Start them with `torchrun --nproc-per-node 2`.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from throughput import GPU_WORKS, WARM_UP, WORKS, clock, spread
from work import RATE, train_module_for

from codistill.distributed.teams import accelerator
from codistill.models.batch import Batch
from codistill.training.step import StepBatch

SWAP = {"online_distillation": "original", "distillation_steps": 1 << 30}
MODES: dict[str, dict[str, Any]] = {
    "none": {"num_teams": 2},
    "original": SWAP,
    "bf16-peer": SWAP | {"peer_precision": "bf16"},
    "int8-peer": SWAP | {"peer_precision": "int8"},
    "topk": {"online_distillation": "logit", "logit_payload": "topk"},
    "sampled": {"online_distillation": "logit", "logit_payload": "sampled"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS | GPU_WORKS, default="mini-128")
    parser.add_argument("--batch_size", type=int, help="(default: the work's)")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES)[1:])
    options = parser.parse_args()
    dist.init_process_group("gloo")
    work, device = (WORKS | GPU_WORKS)[options.work], accelerator()
    work = work._replace(batch_size=options.batch_size or work.batch_size)
    modes = ["none", *options.modes]
    train_modules = {
        m: train_module_for(work, options.precision, device, **MODES[m]) for m in modes
    }
    ratios: dict[str, list[float]] = {mode: [] for mode in modes}
    for seed in range(WARM_UP + options.steps):
        batch, seconds = Batch.pack(*work.rows(seed)).to(device), {}
        for mode, train_module in train_modules.items():
            dist.barrier()
            start = clock()
            train_module.step(StepBatch([batch]), RATE).losses.cpu()
            dist.all_reduce(torch.zeros(1))  # A step is over when the slower team's is.
            seconds[mode] = clock() - start
            ratios[mode].append(seconds[mode] / seconds["none"])
    if dist.get_rank() == 0:
        for mode in options.modes:
            print(f"{mode}: {spread(ratios[mode][WARM_UP:], '{:.2f}×')}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

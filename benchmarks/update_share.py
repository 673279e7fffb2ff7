"""What the optimizer's update adds to the forward and backward pass, at several batch sizes."""

import argparse

import torch.distributed as dist
from throughput import GPU_WORKS, WORKS, clock, spread
from torch import Tensor
from work import RATE, train_module_for

from codistill.distributed.teams import accelerator
from codistill.models.batch import Batch
from codistill.training.step import StepBatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS | GPU_WORKS, default="modern-128")
    parser.add_argument("--optimizer", default="muon")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[64, 128, 192])
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    work, device = (WORKS | GPU_WORKS)[options.work], accelerator()
    precision = "fp32" if device.type == "cpu" else "bf16"
    module = train_module_for(work, precision, device, optimizer=options.optimizer)
    update, began = module.optimizer.step, []

    def timed_update(lr: float, loss_scale: Tensor) -> Tensor:
        loss_scale.cpu()  # This waits for the device.
        began.append(clock())
        return update(lr, loss_scale)

    module.optimizer.step = timed_update  # type: ignore[method-assign]
    for size in options.batch_sizes:
        shares = []
        for seed in range(1 + options.steps):
            batch = Batch.pack(*work._replace(batch_size=size).rows(seed)).to(device)
            start = clock()
            module.step(StepBatch([batch]), RATE).losses.cpu()
            shares.append((clock() - began[-1]) / (began[-1] - start))
        print(f"{size * work.length:,} tokens: {spread(shares[1:], '{:.1%}')}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""`codistill train` with torchft's streaming DiLoCo in place of ours, under `link.py`.

The inner steps and the outer settings stay ours. torchft quantises only on GPUs, so it sends fp32.
"""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft  # type: ignore[import-not-found]
from torch import nn
from torchft._torchft import LighthouseServer  # type: ignore[import-not-found]
from torchft.local_sgd import DiLoCo  # type: ignore[import-not-found]

from codistill import cli
from codistill.config import TrainConfig
from codistill.sync.base import ParameterSync
from codistill.training import builders

LIGHTHOUSE_PORT, STORE_PORT, FRAGMENTS = 29510, 29511, 2


class Theirs(ParameterSync):
    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        rank, outer = dist.get_rank(), config.diloco
        address, wait = f"10.77.0.{rank + 1}", timedelta(minutes=5)
        os.environ["GLOO_SOCKET_IFNAME"] = "link0"
        self.lighthouse = None if rank else LighthouseServer(f"{address}:{LIGHTHOUSE_PORT}", 2)
        self.store = dist.TCPStore(address, STORE_PORT, is_master=True, wait_for_workers=False)
        self.manager = torchft.Manager(
            torchft.ProcessGroupGloo(wait),
            model.load_state_dict,
            model.state_dict,
            min_replica_size=2,
            use_async_quorum=False,
            timeout=wait,
            rank=0,
            world_size=1,
            store_addr=address,
            store_port=STORE_PORT,
            lighthouse_addr=f"http://10.77.0.1:{LIGHTHOUSE_PORT}",
            replica_id=str(rank),
            hostname=address,
            init_sync=False,
        )
        parts = [nn.ParameterList() for _ in range(FRAGMENTS)]
        for weight in sorted(model.parameters(), key=lambda weight: -weight.numel()):
            min(parts, key=lambda part: sum(each.numel() for each in part)).append(weight)
        lr, momentum = outer.outer_settings(2)
        optimizers = [torch.optim.SGD(part, lr, momentum, nesterov=momentum > 0) for part in parts]
        self.clock = torch.optim.SGD([torch.zeros(1)])  # torchft counts an optimizer's steps.
        # The longest delay that it allows, which hides most of the link, and the paper's mix.
        delay = outer.every // FRAGMENTS - 1
        how = {"pin_memory": False, "fragment_sync_delay": delay, "fragment_update_alpha": 0.5}
        DiLoCo(self.manager, parts, self.clock, optimizers, outer.every, **how).__enter__()

    def step(self) -> None:
        self.clock.step()

    def close(self) -> None:
        self.manager.shutdown(wait=False)


def build_syncs(model: nn.Module, config: TrainConfig, *_: Any) -> dict[str, ParameterSync]:
    return {"diloco": Theirs(model, config)}


if __name__ == "__main__":
    builders.build_syncs = build_syncs  # type: ignore[assignment]
    cli.main(["train", *sys.argv[1:]])

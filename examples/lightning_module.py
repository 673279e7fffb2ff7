"""Codistillation in Lightning: two teams learn which of four numbers is largest.

torchrun --standalone --nproc-per-node 4 examples/lightning_module.py runs/lightning
"""

import argparse
import os
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

import codistill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_dir", type=Path)
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

teams = codistill.split(2)
torch.manual_seed(dist.get_rank())  # Teams need their own weights and their own data.


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))

    def on_train_start(self) -> None:  # By now the network is on its device.
        burnin = options.steps // 3
        self.co = codistill.Codistiller(self.network, teams, burnin_steps=burnin, every=20)

    def training_step(self, inputs: Tensor) -> Tensor:
        logits = self.network(inputs)
        return F.cross_entropy(logits, inputs.argmax(1)) + self.co.loss(logits, inputs)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        self.co.step()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


model, local_ranks = Classifier(), int(os.environ["LOCAL_WORLD_SIZE"])
trainer = pl.Trainer(
    strategy=DDPStrategy(process_group=teams.dp_group),  # The default would merge the teams.
    devices=local_ranks,
    num_nodes=dist.get_world_size() // local_ranks,
    max_epochs=1,
    barebones=True,  # Lightning's checkpoints and logs would hold only the first team.
)
rows: Any = torch.randn(64 * options.steps * dist.get_world_size(), 4)
trainer.fit(model, DataLoader(rows, batch_size=64))

inputs = torch.randn(1000, 4)
accuracy = (model.network.cpu()(inputs).argmax(1) == inputs.argmax(1)).float().mean()
print(f"team {teams.team}: accuracy {accuracy:.0%}, {model.co.bytes_sent:,} bytes sent")
if teams.team_rank == 0:
    options.output_dir.mkdir(parents=True, exist_ok=True)
    torch.save(model.network.state_dict(), options.output_dir / f"team.{teams.team}.pt")

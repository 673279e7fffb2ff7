"""Codistillation in a loop of your own: two teams learn which of four numbers is largest.

torchrun --standalone --nproc-per-node 2 examples/own_loop.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import codistill

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # Teams need their own weights and their own data.

teams = codistill.split(2)
network = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
model = DDP(network, process_group=teams.dp_group)
co = codistill.Codistiller(model, teams, burnin_steps=100, every=20)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(300):
    inputs = torch.randn(64, 4)
    logits = model(inputs)
    loss = F.cross_entropy(logits, inputs.argmax(1)) + co.loss(logits, inputs)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    co.step()

inputs = torch.randn(1000, 4)
accuracy = (network(inputs).argmax(1) == inputs.argmax(1)).float().mean()
print(f"team {teams.team}: accuracy {accuracy:.0%}, {co.bytes_sent:,} bytes sent")
dist.destroy_process_group()

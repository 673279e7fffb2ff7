"""Codistil a ResNet on a folder laid out as ImageNet is: train/CLASS/* and val/CLASS/*.

    torchrun --nproc-per-node 8 examples/images/train.py DATA OUTPUT --mode overlap

Each team's weights end up in OUTPUT/weight.TEAM.pth. The defaults are for ResNet-50.
"""

import argparse
import math
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from image_folder import ImageFolder, training_batches
from lars import Lars
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from transformers import ResNetConfig, ResNetForImageClassification

import codistill

MODES = {"plain": "none", "swap": "original", "overlap": "overlap", "same-data": "logit"}
SMALL = {"layer_type": "basic", "embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1]}


def parse_train_config() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("output", type=Path)
    add("--mode", choices=MODES, default="swap")
    add("--teams", type=int, default=2, help="in plain mode they train apart")
    add("--small", action="store_true", help="two residual blocks, for small pictures")
    add("--size", type=int, default=224, help="pixels on each side")
    add("--least_area", type=float, default=0.08, help="of a random crop; 1 crops nothing")
    add("--epochs", type=int, default=90)
    add("--batch_size", type=int, default=256, help="on each rank")
    add("--learning_rate", type=float, default=10)
    add("--weight_decay", type=float, default=1e-4)
    add("--label_smoothing", type=float, default=0.1)
    add("--burnin", type=float, default=0.3, help="as a share of the steps")
    add("--every", type=int, default=50, help="steps between swaps")
    add("--weight", type=float, default=1.0, help="the factor on the divergence")
    add("--workers", type=int, default=4)
    add("--seed", type=int, default=0)
    return parser.parse_args()


@torch.no_grad()
def accuracy(network: nn.Module, loader: DataLoader, teams: codistill.Teams) -> float:
    """Each rank has kept its own BatchNorm statistics, so the team first takes their mean."""
    statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
    codistill.flat_dist_call(
        statistics, dist.all_reduce, op=dist.ReduceOp.AVG, group=teams.dp_group
    )
    network.eval()
    device, counts = statistics[0].device, torch.zeros(2)
    for images, labels in loader:
        guesses = network(images.to(device)).logits.argmax(1).cpu()
        counts += torch.tensor([(guesses == labels).sum(), len(labels)])
    network.train()
    dist.all_reduce(counts, group=teams.dp_group)
    return float(counts[0] / counts[1])


def main(options: argparse.Namespace) -> None:
    training = ImageFolder(options.data / "train", options.size, options.least_area)
    held_out = ImageFolder(options.data / "val", options.size, options.least_area, training.classes)
    options.output.mkdir(parents=True, exist_ok=True)
    if torch.cuda.is_available():
        torch.cuda.set_device(dist.get_node_local_rank())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    teams = codistill.split(options.teams)
    per_epoch = len(training) // (options.batch_size * teams.team_size)
    if not (steps := per_epoch * options.epochs):
        raise ValueError(f"{len(training)} images are too few for this --batch_size")

    torch.manual_seed(options.seed * options.teams + teams.team)
    config = ResNetConfig(num_labels=len(training.classes), **SMALL if options.small else {})
    network = ResNetForImageClassification(config).to(device)
    model = DDP(network, process_group=teams.dp_group, broadcast_buffers=False)
    co = codistill.Codistiller(
        model,
        teams,
        mode=MODES[options.mode],  # type: ignore[arg-type]
        burnin_steps=round(options.burnin * steps),
        every=options.every,
        weight=options.weight,
    )
    optimizer = Lars(network.parameters(), options.learning_rate, options.weight_decay)
    warmup = math.ceil(steps / 20)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (1 - step / steps) ** 2)
    )

    def stream(step: int) -> tuple[int, ...]:
        return options.seed, teams.num_teams if co.shares_batches(step) else teams.team

    keys = training_batches(len(training), options.batch_size, steps + 1, teams, stream)
    loader = DataLoader(training, batch_sampler=keys, num_workers=options.workers)
    batches = ((images.to(device), labels.to(device)) for images, labels in loader)
    share = [(index, None) for index in range(teams.team_rank, len(held_out), teams.team_size)]
    checks = DataLoader(held_out, options.batch_size, sampler=share, num_workers=options.workers)

    for step, ((images, labels), (upcoming, _)) in enumerate(pairwise(batches), 1):
        logits = model(images).logits
        loss = F.cross_entropy(logits, labels, label_smoothing=options.label_smoothing)
        loss = loss + co.loss(logits, images)
        if options.mode == "overlap":
            co.prefetch(upcoming, during=loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        co.step()
        if step % per_epoch == 0:
            score = accuracy(network, checks, teams)
            if teams.team_rank == 0:
                print(f"team {teams.team}, epoch {step // per_epoch}: accuracy {score:.2%}")
                scratch = options.output / f".weight.{teams.team}.pth"
                torch.save(network.state_dict(), scratch)
                scratch.replace(options.output / f"weight.{teams.team}.pth")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(parse_train_config())
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None

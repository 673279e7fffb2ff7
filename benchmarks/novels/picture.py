"""Draw the manual's pictures of held-out loss from the tables in `results`."""

import argparse
import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

RESULTS = Path(__file__).with_name("results")
COLOURS = "tab:gray", "tab:cyan", "tab:blue", "tab:green"


class Picture(NamedTuple):
    table: str
    axis: str
    methods: dict[str, str]
    """For each curve's label, some text that is in the flags of its rows and of no others."""
    highest_loss: float | None = None


SECONDS, STEPS, SHARE = "seconds on one CPU core", "steps", "share of the run"
PICTURES = {
    "time-to-loss": Picture(
        "amx",
        SECONDS,
        {
            "transformers' Trainer, tuned AdamW": "Trainer",
            "--recipe fast, 600 steps": "--max_steps=600",
            "--recipe fast, 1,000 steps": "fast --recipe=final.toml --precision",
            "with --recipe slow-link: two teams that share the core,\nand send 500× fewer bytes": (
                "slow-link"
            ),
        },
    ),
    "plentiful-text": Picture(
        "teams",
        STEPS,
        {
            "all-reduce": "--train_batch_size=128",
            "two teams, --recipe slow-link": "--train_batch_size=64",
            "eight teams, --recipe slow-link": "--num_teams=8",
        },
    ),
    "scarce-text": Picture(
        "scarce-test",
        SHARE,
        {
            "all-reduce": "--weight_decay_rate=0.22",
            "all-reduce, with dropout and more weight decay": "dropout",
            "two teams that average and codistil": "--online_distillation",
        },
        highest_loss=4.6,
    ),
    "large-batch": Picture(
        "large-test",
        STEPS,
        {
            "all-reduce, 1,024 rows": "--max_steps=40",
            "two teams of 1,024 rows": "--diloco_steps",
        },
    ),
}


def curve(row: dict[str, str], axis: str) -> np.ndarray:
    steps, losses = np.array([point.split(":") for point in row["curve"].split()], float).T
    end = {SECONDS: float(row["seconds"]), STEPS: steps[-1], SHARE: 1.0}[axis]
    return np.stack((end * steps / steps[-1], losses))


def draw(picture: Picture) -> Figure:
    """A curve is the mean over the seeds that recorded one, and its band is their range."""
    with (RESULTS / f"{picture.table}.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["curve"]]
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    for (label, text), colour in zip(picture.methods.items(), COLOURS, strict=False):
        seeds = np.stack([curve(row, picture.axis) for row in rows if text in row["flags"]])
        places, losses = seeds.mean(0)
        axes.plot(places, losses, "o-", color=colour, label=label, markersize=4)
        axes.fill_between(places, seeds[:, 1].min(0), seeds[:, 1].max(0), color=colour, alpha=0.2)
    axes.set(xlabel=picture.axis, ylabel="held-out loss", xlim=0, ylim=(None, picture.highest_loss))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder for the pictures")
    output = parser.parse_args().output
    for name, picture in PICTURES.items():
        draw(picture).savefig(output / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main()

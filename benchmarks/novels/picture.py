"""Draw the README's picture of held-out loss against time, from `results.csv`."""

import argparse
import csv
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

# Each curve's label and colour, and some text that is in the flags of its rows and of no others.
CURVES = (
    ("transformers' Trainer, tuned AdamW", "tab:gray", "Trainer"),
    ("codistill", "tab:blue", "--max_steps=600 --precision=bf16"),
)


def curve(row: dict[str, str]) -> np.ndarray:
    steps, losses = np.array([point.split(":") for point in row["curve"].split()], float).T
    return np.stack((float(row["seconds"]) * steps / steps[-1], losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the PNG file to write")
    output = parser.parse_args().output
    with Path(__file__).with_name("results.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["curve"]]
    figure = Figure((7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for label, colour, text in CURVES:
        seconds, losses = np.mean([curve(row) for row in rows if text in row["flags"]], axis=0)
        axes.plot(seconds, losses, "o-", color=colour, label=label, markersize=4)
    axes.set(xlabel="seconds on one CPU core", ylabel="held-out loss", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main()

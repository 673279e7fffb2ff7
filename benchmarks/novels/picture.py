"""Draw the README's picture from the results of `english.py`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

CURVES = (
    ("trainer", "transformers' Trainer, tuned AdamW", "tab:gray"),
    ("codistill", "codistill", "tab:blue"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="english.json")
    parser.add_argument("output", type=Path, help="the PNG file to write")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    figure = Figure((8.5, 3.2), layout="constrained")
    loss, blimp = figure.subplots(1, 2)
    for name, label, colour in CURVES:
        curve, style = results[name]["curve"], {"color": colour, "marker": "o", "markersize": 4}
        loss.plot(
            [at["seconds"] / 60 for at in curve], [at["loss"] for at in curve], label=label, **style
        )
        scored = [at for at in curve if "blimp" in at]
        blimp.plot(
            [at["tokens"] / 1e6 for at in scored], [100 * at["blimp"] for at in scored], **style
        )
    loss.set(xlabel="minutes of training", ylabel="held-out loss", xlim=0)
    blimp.set(xlabel="millions of tokens", ylabel="BLiMP (chance is 50)", xlim=0, ylim=50)
    for axes in (loss, blimp):
        axes.spines[["top", "right"]].set_visible(False)
    loss.legend(frameon=False)
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()

"""A comparison's page."""

from itertools import cycle, product

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from codistill.experiments.report.page import MOST_POINTS, Page, plain_label
from codistill.experiments.results import Comparison, Outcome

_ABOUT = (
    "Masked-LM losses are means over teams and seeds, with the standard deviation over seeds. "
    "Compute counts a peer's forward pass as a third of a step. Megabytes are one side's."
)


def comparison_page(title: str, comparison: Comparison) -> Page:
    page, outcomes = Page(title, _ABOUT, comparison.table()), comparison.outcomes
    axes = {
        "steps": "step",
        "sequences": "compute, in sequences",
        "seconds": "seconds on one machine",
        "bytes": "bytes across the link",
    }
    caption = "Bands run from the best seed to the worst. The dotted line is the target."
    with page.chart("loss", "Held-out loss against each cost", caption, 4) as panels:
        for panel, (name, label) in zip(panels, axes.items(), strict=True):
            costs = [each.series(name) for each in outcomes.values()]
            if name == "bytes" and any(cost.any() for cost in costs):
                panel.set_xscale("log")
                costs = [np.where(cost > 0, cost, np.nan) for cost in costs]
            _curves(panel, comparison, costs, label)
        _legend(panels[0], outcomes)
    link = f"{comparison.link_mbps:,g} Mbit/s"
    caption = (
        "Calculated: the measured time, plus the time for the bytes that cannot travel beside "
        "computation. All-reduce is given perfect overlap, and latency is left out."
    )
    with page.chart("link", f"On a link of {link}", caption) as (panel,):
        seconds = [each.seconds_on(comparison.link_mbps) for each in outcomes.values()]
        _curves(panel, comparison, seconds, f"seconds at {link}")
        _legend(panel, outcomes)
    return page


def _curves(panel: Axes, comparison: Comparison, costs: list[np.ndarray], label: str) -> None:
    losses = [each.series("loss") for each in comparison.outcomes.values()]
    looks = cycle(product(("-", "--", "-."), map(colormaps["tab10"], range(10))))
    for cost, loss, (dashes, colour) in zip(costs, losses, looks, strict=False):
        shown = np.unique(np.linspace(0, loss.shape[1] - 1, MOST_POINTS).astype(int))
        cost, loss = cost[:, shown], loss[:, shown]
        panel.plot(cost.mean(0), loss.mean(0), dashes, color=colour, marker=".", markevery=[-1])
        panel.fill_between(cost.mean(0), loss.min(0), loss.max(0), color=colour, alpha=0.2, lw=0)
    panel.axhline(comparison.target, color="grey", linestyle=":")
    panel.set(xlabel=label, ylabel="held-out loss")
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.xaxis.set_minor_formatter("")
    # The first quarter falls so steeply that it would flatten every difference that lasts.
    later = np.concatenate([loss[:, loss.shape[1] // 4 :].ravel() for loss in losses])
    if (later := later[np.isfinite(later)]).size and (span := np.ptp(later)):
        panel.set_ylim(min(later.min(), comparison.target) - span / 20, later.max() + span / 20)


def _legend(panel: Axes, outcomes: dict[str, Outcome]) -> None:
    # Given outright, since matplotlib would pass over a label that starts with an underscore.
    names = list(map(plain_label, outcomes))
    panel.get_figure(root=True).legend(panel.lines[: len(names)], names, loc="outside right upper")  # type: ignore[union-attr]

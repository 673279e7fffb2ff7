"""One run's page, from its metrics files."""

import sys
from collections import Counter
from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from codistill.errors import InputError
from codistill.experiments.report.page import MOST_POINTS, Page
from codistill.metrics.jsonl import metrics_files, metrics_path, rows_until
from codistill.metrics.timers import PARTS
from codistill.storage.files import read_json

Rows = list[dict[str, Any]]

_LAST_VALUES = {
    "step": ("Step", "{:,}"),
    "mlm_loss": ("Masked-LM loss", "{:.3f}"),
    "eval_mlm_loss": ("Held-out loss", "{:.3f}"),
    "eval_mlm_accuracy": ("Accuracy", "{:.1%}"),
    "eval_ensemble_loss": ("Ensemble's loss", "{:.3f}"),
    "eval_agreement": ("Agreement", "{:.1%}"),
    "elapsed_seconds": ("Seconds", "{:,.0f}"),
    "cross_team_bytes": ("Bytes sent", "{:,}"),
}
_LABELS = {
    "mlm_loss": "masked-LM loss in training",
    "eval_mlm_loss": "held-out masked-LM loss",
    "nsp_loss": "next-sentence loss",
    "distillation_loss": "distillation loss",
    "eval_agreement": "same best guess",
    "eval_divergence": "KL between teams",
    "tokens_per_second": "real tokens a second",
    "cross_team_bytes": "bytes sent to other teams",
}


def run_page(folder: Path) -> Page:
    teams = _read(folder)
    record = read_json(folder / "run.json") if (folder / "run.json").is_file() else {}
    mode = record.get("settings", {}).get("online_distillation", "none")
    about = f"{len(teams)} team(s), with --online_distillation {mode}. These are the latest values."
    page, first = (
        Page(folder.resolve().name, about, _table(folder, teams)),
        next(iter(teams.values())),
    )

    def draw(name: str, title: str, caption: str, keys: list[str]) -> None:
        if not (keys := [key for key in keys if np.nan_to_num(_series(first, key)[1]).any()]):
            return
        with page.chart(name, title, caption, len(keys)) as panels:
            for panel, key in zip(panels, keys, strict=True):
                _lines(panel, key, teams)
                _mark_stages(panel, first, codistils=mode != "none")
            for panel in (p for p in panels if len(p.get_legend_handles_labels()[0]) > 1):
                panel.legend(fontsize="small")

    caption = "Burn-in is shaded, as far as the logged rows show it. A dashed line starts phase 2."
    draw(
        "losses", "Losses", caption, ["mlm_loss", "eval_mlm_loss", "distillation_loss", "nsp_loss"]
    )
    caption = "On held-out masked tokens, as the mean over pairs of teams."
    draw("teams", "Agreement between teams", caption, ["eval_agreement", "eval_divergence"])
    caption = "Speeds include evaluations and snapshots."
    draw("speed", "Throughput and bytes", caption, ["tokens_per_second", "cross_team_bytes"])
    if any("data_seconds" in row for row in first):
        caption = "On the first team's first rank. Waits for gradients and logits count as its own."
        with page.chart("time", "Where a step's time goes", caption) as (panel,):
            _time(panel, first)
            _mark_stages(panel, first, codistils=False)
    return page


def _read(folder: Path) -> dict[int, Rows]:
    paths = metrics_files(folder)
    most = min(MOST_POINTS, max(20, 4 * MOST_POINTS // max(1, len(paths))))
    teams = {team: _thinned(path, most) for team, path in paths.items()}
    if not any(teams.values()):
        why = "has no metrics yet" if folder.is_dir() else "does not exist"
        raise InputError(f"{folder} {why}; give the --output_dir of a run or of a comparison")
    return {team: rows for team, rows in teams.items() if rows}


def _thinned(path: Path, most: int) -> Rows:
    """About `most` rows of each kind. Each has the mean losses and speed of those it replaces."""
    counts = Counter("loss" in row for row in rows_until(path, sys.maxsize))
    waiting: dict[bool, Rows] = {True: [], False: []}
    kept = []
    for row in rows_until(path, sys.maxsize):
        (group := waiting[kind := "loss" in row]).append(row)
        if len(group) * most >= counts[kind]:
            kept.append(_merged(group))
            group.clear()
    kept += [_merged(group) for group in waiting.values() if group]
    return sorted(kept, key=lambda row: row["step"])


def _merged(rows: Rows) -> dict[str, Any]:
    averaged = (key for key in rows[-1] if key.endswith(("loss", "per_second")))
    values = {key: [row[key] for row in rows if row.get(key) is not None] for key in averaged}
    return rows[-1] | {key: fmean(each) for key, each in values.items() if each}


def _table(folder: Path, teams: Iterable[int]) -> list[list[str]]:
    files = {team: rows_until(metrics_path(folder, team), sys.maxsize) for team in teams}
    latest = {team: {k: v for row in rows for k, v in row.items()} for team, rows in files.items()}
    keys = [key for key in _LAST_VALUES if any(key in values for values in latest.values())]
    table = [["Team", *(_LAST_VALUES[key][0] for key in keys)]]
    for team, values in latest.items():
        cells = (
            "" if values.get(k) is None else _LAST_VALUES[k][1].format(values[k]) for k in keys
        )
        table.append([str(team), *cells])
    return table


def _series(rows: Rows, key: str) -> np.ndarray:
    """Steps and values. A value that was not finite leaves a gap."""
    return np.array([(row["step"], row[key]) for row in rows if key in row], float).reshape(-1, 2).T


def _lines(panel: Axes, key: str, teams: dict[int, Rows]) -> None:
    def line(rows: Rows, key: str, label: str, colour: str) -> None:
        steps, values = _series(rows, key)
        if steps.size:
            panel.plot(steps, values, label=label, color=colour, marker="." * (steps.size < 30))

    first = next(iter(teams.values()))
    if key in ("eval_agreement", "eval_divergence"):
        line(first, key, "", "black")
    else:
        for team, rows in teams.items():
            line(rows, key, f"team {team}", f"C{team}")
    if key == "eval_mlm_loss":
        line(first, "eval_ensemble_loss", "ensemble", "black")
    if key == "eval_agreement":
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    if key in ("tokens_per_second", "cross_team_bytes"):
        panel.yaxis.set_major_formatter(EngFormatter(sep=""))
        panel.set_ylim(bottom=0)
    panel.set(xlabel="step", ylabel=_LABELS[key])


def _mark_stages(panel: Axes, rows: Rows, codistils: bool) -> None:
    def alone(pair: tuple[dict[str, Any], dict[str, Any]]) -> bool:
        return codistils and pair[1].get("distillation_loss") == pair[1].get("teacher_loss", 0)

    pairs = list(pairwise([{"step": 0}, *(row for row in rows if "loss" in row)]))
    spans = [list(group) for burning_in, group in groupby(pairs, alone) if burning_in]
    for n, span in enumerate(spans):
        ends = span[0][0]["step"], span[-1][1]["step"]
        panel.axvspan(*ends, color="grey", alpha=0.12, lw=0, label="" if n else "burn-in")
    for before, after in pairs[1:]:
        if before.get("phase") != after.get("phase"):
            panel.axvline(before["step"], color="grey", linestyle="--", label="phase 2")


def _time(panel: Axes, rows: Rows) -> None:
    rows = [row for row in rows if "data_seconds" in row]
    keys = "step", "elapsed_seconds", *(f"{part}_seconds" for part in PARTS)
    totals = np.array([[row[key] for row in rows] for key in keys], float)
    steps, elapsed, *parts = np.diff(totals, prepend=0)
    times = 1000 * np.array([elapsed - sum(parts), *parts]) / np.maximum(1, steps)
    names = "own forward and backward", *PARTS
    labels = [
        f"{name}, {t @ steps / (1000 * elapsed.sum()):.1%}"
        for name, t in zip(names, times, strict=True)
    ]
    edges, held = np.append(0, totals[0]), np.hstack((times[:, :1], times))
    panel.stackplot(edges, held, labels=labels, step="pre", linewidth=0)
    panel.set(xlabel="step", ylabel="milliseconds a step")
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True)

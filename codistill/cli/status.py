"""Show each team's step, loss, speed and last contact, from the teams' --exchange_dir."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from codistill.errors import InputError
from codistill.metrics.status import read_statuses
from codistill.options.fields import option
from codistill.options.flags import parse
from codistill.storage.store import Store
from codistill.storage.urls import Location

_COLUMNS = {
    "step": ("step", "{:,.0f}"),
    "of": ("last_step", "{:,.0f}"),
    "round": ("round", "{:,.0f}"),
    "loss": ("mlm_loss", "{:.3f}"),
    "held-out": ("eval_mlm_loss", "{:.3f}"),
    "tokens/s": ("tokens_per_second", "{:,.0f}"),
}


@dataclass(frozen=True)
class Config:
    exchange_dir: Location = option("the folder or URL in which the teams meet", positional=True)


def run(argv: Sequence[str]) -> None:
    place = parse(Config, argv, "status", __doc__).exchange_dir
    if not (statuses := read_statuses(Store(place))):
        raise InputError(f"no team has reported in {place}; give the jobs' --exchange_dir")
    table = [["team", *_COLUMNS, "last contact"]]
    for team, status in statuses.items():
        cells = (shape.format(status[k]) if k in status else "-" for k, shape in _COLUMNS.values())
        table.append([str(team), *cells, _contact(status)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for *figures, contact in table:
        print(*map(str.rjust, figures, widths), contact, sep="  ")


def _contact(status: Mapping[str, float]) -> str:
    if "time" not in status:
        return "its file is damaged"
    age = timedelta(seconds=max(0, round(time.time() - status["time"])))
    end = "finished" if status.get("step") == status.get("last_step") else "stopped"
    return f"{age} ago" + f", when it {end}" * bool(status.get("stopped"))

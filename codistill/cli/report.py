"""Draw a run, a comparison or scores, as one self-contained HTML page and as PNGs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from codistill.errors import InputError
from codistill.options.fields import option
from codistill.options.flags import parse
from codistill.storage.copies import local_copy, named_as
from codistill.storage.urls import URL, Location


@dataclass(frozen=True, kw_only=True)
class Config:
    path: Location = option(
        "a run, or the folder or JSON of a comparison or of scores", positional=True
    )
    output_dir: Path | None = option(
        "(default: report, inside that folder, or here for a URL)", None
    )
    link_mbps: float | None = option("(default: as given to compare)", None, above=0)
    target_loss: float | None = option("(default: as given to compare)", None, above=0)


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "report", __doc__)
    from codistill.experiments.results import RECORD, Comparison
    from codistill.experiments.scores import SCORES, SUBFOLDER, Scores

    if find_spec("matplotlib") is None:
        raise InputError("a report needs matplotlib; install codistill's 'report' extra")
    from codistill.experiments.report.comparison import comparison_page
    from codistill.experiments.report.run import run_page
    from codistill.experiments.report.scores import add_scores, scores_page

    path = local_copy(config.path, ["run.json", "metrics.*.jsonl", RECORD, f"*{SCORES}"])
    record = path if path.is_file() else path / RECORD
    asked = {name: v for name in ("link_mbps", "target_loss") if (v := getattr(config, name))}
    scores = path if path.name == SCORES else path / SCORES
    if record.is_file() and record.name != SCORES:
        title = (record.parent if record.name == RECORD else record.with_suffix("")).resolve().name
        page = comparison_page(title, dataclasses.replace(Comparison.open(record), **asked))
        if record.name == RECORD and (scores := record.parent / SUBFOLDER / SCORES).is_file():
            add_scores(page, Scores.open(scores))
    elif asked:
        raise InputError(f"--{min(asked)} applies only to a comparison, and {path} has no {RECORD}")
    elif scores.is_file():
        page = scores_page(scores.parent.resolve().name, Scores.open(scores))
    else:
        with named_as(config.path, path):
            page = run_page(path)
    beside = record.parent
    if isinstance(config.path, URL):
        page.title, beside = config.path.name, Path()
    print(f"wrote {page.write(config.output_dir or beside / 'report')}")

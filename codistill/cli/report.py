"""Draw a run or a comparison, as one self-contained HTML page and as PNGs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from codistill.utils.errors import InputError
from codistill.utils.flags import parse
from codistill.utils.options import option


@dataclass(frozen=True, kw_only=True)
class Config:
    path: Path = option("a run, a comparison, or its comparison.json", positional=True)
    output_dir: Path | None = option("(default: report, inside that folder)", None)
    link_mbps: float | None = option("(default: as given to compare)", None, above=0)
    target_loss: float | None = option("(default: as given to compare)", None, above=0)


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "report", __doc__)
    from codistill.experiments.results import RECORD, Comparison

    if find_spec("matplotlib") is None:
        raise InputError("a report needs matplotlib; install codistill's 'report' extra")
    from codistill.experiments.report.comparison import comparison_page
    from codistill.experiments.report.run import run_page

    path = config.path
    record = path if path.is_file() else path / RECORD
    asked = {name: v for name in ("link_mbps", "target_loss") if (v := getattr(config, name))}
    if record.is_file():
        title = (record.parent if record.name == RECORD else record.with_suffix("")).resolve().name
        page = comparison_page(title, dataclasses.replace(Comparison.open(record), **asked))
    elif asked:
        raise InputError(f"--{min(asked)} applies only to a comparison, and {path} has no {RECORD}")
    else:
        page = run_page(path)
    print(f"wrote {page.write(config.output_dir or record.parent / 'report')}")

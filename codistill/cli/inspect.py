"""Verify a run's snapshots, or describe shards and read all their rows. Exits with 1 on a fault."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.options.fields import option
from codistill.options.flags import parse
from codistill.storage.urls import Location


@dataclass(frozen=True)
class Config:
    path: Location = option(
        "a run, a snapshot, or a folder, glob or zip of shards", positional=True
    )
    config_file: Path | None = option("also check that this model can take the shards", None)


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "inspect", __doc__)
    from codistill.job.inspection import inspect

    sys.exit(int(inspect(config.path, config.config_file)))

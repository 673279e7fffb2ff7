"""Test and time this machine's devices, in about two minutes. It exits with 0 if they are right.

Run it before a long job, and paste its output into a bug report. It uses every GPU here, and under
torchrun it also tests the links between the nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from codistill.options.fields import option
from codistill.options.flags import parse


@dataclass(frozen=True)
class Config:
    num_ranks: int | None = option(
        "the processes to start without torchrun (default: one for each GPU)",
        None,
        least=1,
        most=1 << 10,
    )


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "check", __doc__)
    from codistill.job.check import check

    check(config.num_ranks)

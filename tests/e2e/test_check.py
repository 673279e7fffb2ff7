"""`codistill check`, on whichever devices the machine has."""

import pytest
import torch
from harness import Ranks

from codistill.cli import main
from codistill.ops import checks


def check(rank, broken):
    if rank == broken:
        checks.CASES["Muon"] = lambda ops, new: [torch.rand(3)]
    main(["check"])


@pytest.mark.parametrize(("ranks", "broken"), [(2, 1), (1, None), (2, None)])
@pytest.mark.slow
def test_it_passes_only_if_every_rank_is_right(ranks, broken):
    job = Ranks(ranks, check, broken)
    assert job.wait(patience=400) == [int(broken is not None)] * ranks, job.output
    lines = job.outputs[0].splitlines()
    assert all(any(name in line for line in lines) for name in (*checks.CASES, "tokens/s"))
    assert any(line.startswith("ok     collectives") for line in lines) == (ranks > 1)
    failed = [line.split()[1:4] for line in lines if line.startswith("FAILED")]
    assert failed == ([] if broken is None else [["Muon", "rank", "1:"]])

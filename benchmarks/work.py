"""What the benchmarks train on: a model and random batches."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from codistill.data.rows import Rows
from codistill.models.base import Bert
from codistill.models.config import BertConfig, read_config
from codistill.ops import choose_ops
from codistill.ops.cuda.ops import why_not_triton
from codistill.options.presets import find_preset
from codistill.spec.execution import Execution
from codistill.training.trial import Trial, random_rows

RATE = 1e-4


class Work(NamedTuple):
    model: str
    batch_size: int
    length: int
    padding: float
    """The mean share of each row that is padding."""
    vocab_size: int = 30522

    @property
    def config(self) -> BertConfig:
        return read_config(find_preset(Path(self.model), ".json", "model"), self.vocab_size)

    def rows(self, seed: int) -> Rows:
        return random_rows(seed, self.batch_size, self.length, self.vocab_size, self.padding)


def trial_of(model: Bert, precision: str, device: torch.device, **flags: Any) -> Trial:
    """With AdamW, as the baselines have it. A GPU runs as by default, or as with `compile`."""
    asked = bool(flags.get("compile"))
    execution = Execution() if why_not_triton(device) else Execution(True, asked, asked)
    choose_ops(device, execution.ops(device))
    return Trial(model, device, precision, execution.replayed, **{"optimizer": "adam"} | flags)

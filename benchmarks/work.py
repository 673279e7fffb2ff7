"""A model and its batches, and the trainer's own step on them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import codistill
from codistill.config import TrainConfig
from codistill.data.rows import Rows
from codistill.distributed.runtime import configure_runtime
from codistill.models.base import Bert
from codistill.models.build import build_model
from codistill.models.config import BertConfig, read_config
from codistill.options.fields import build
from codistill.options.presets import find_preset
from codistill.parallel.replica import ParallelDims
from codistill.spec.models import TeamModels
from codistill.training.builders import build_train_module
from codistill.training.step import TrainModule

RATE, VOCABULARY = 1e-4, 30522


class Work(NamedTuple):
    model: str
    batch_size: int
    length: int
    padding: float
    """The mean share of each row that is padding."""

    @property
    def config(self) -> BertConfig:
        return read_config(find_preset(Path(self.model), ".json", "model"), vocab_size=VOCABULARY)

    def rows(self, seed: int) -> Rows:
        """Random tokens with 15% masked. Lengths are spread evenly, and shaken a little."""
        rng = np.random.default_rng(seed)
        size, length = self.batch_size, self.length
        spread = (np.arange(size) + rng.uniform(0.3, 0.7, size)) / size
        lengths = np.rint(length * (1 - 2 * self.padding * spread)).astype(int)
        real = np.arange(length) < lengths[:, None]
        tokens = rng.integers(1000, VOCABULARY, (size, length)) * real
        labels = np.full_like(tokens, -1)
        for row, count in enumerate(lengths):
            masked = 1 + rng.choice(count - 1, round(0.15 * count), replace=False)
            labels[row, masked], tokens[row, masked] = tokens[row, masked], 103
        segments = ((np.arange(length) >= lengths[:, None] // 2) & real).astype(int)
        return Rows(tokens, segments, lengths, labels, rng.integers(0, 2, size))


def train_module_for(work: Work, precision: str, device: torch.device, **flags: Any) -> TrainModule:
    return train_module_of(build_model(work.config), precision, device, **flags)


def train_module_of(model: Bert, precision: str, device: torch.device, **flags: Any) -> TrainModule:
    config = build(
        TrainConfig, {"input_file": "", "output_dir": Path(), "optimizer": "adam"} | flags
    )
    configure_runtime(config.runtime, device)
    dims = ParallelDims(codistill.split(config.num_teams), device, compiled=config.runtime.compile)
    models = TeamModels([model.config] * config.num_teams, None)
    return build_train_module(model, config, models, dims, precision)

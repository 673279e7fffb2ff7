"""A model and its batches, and the trainer's own step on them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import codistill
from codistill.bert.config import BertConfig, read_config
from codistill.bert.model import build_model
from codistill.data.rows import Rows
from codistill.recipes import find_preset
from codistill.training.layout import Layout
from codistill.training.learner import Learner
from codistill.training.models import Models
from codistill.training.options import TrainOptions
from codistill.training.partners import Partners
from codistill.training.tuning import tune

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


def learner_for(work: Work, precision: str, device: torch.device, **flags: Any) -> Learner:
    options = TrainOptions(input_file="", output_dir=Path(), optimizer="adam", **flags)
    tune(options, device)
    layout = Layout(codistill.split(options.team_count), device, compiled=options.compile)
    partners = Partners(options, Models([work.config] * options.team_count, None))
    return Learner(build_model(work.config), layout, options, precision, partners)

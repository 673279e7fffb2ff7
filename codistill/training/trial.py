"""The trainer's own step on random tokens, with no job around it, for checking and timing it."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from codistill.config import TrainConfig
from codistill.data.rows import Rows
from codistill.distributed.runtime import configure_runtime
from codistill.distributed.teams import Teams, split
from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import BertConfig
from codistill.models.flops import training_flops
from codistill.ops import choose_ops
from codistill.ops.reference import Ops
from codistill.options.fields import build
from codistill.parallel.replica import ParallelDims
from codistill.spec.execution import Execution
from codistill.spec.models import TeamModels
from codistill.training.builders import build_train_module
from codistill.training.dataloader import Shapes
from codistill.training.step import StepBatch

ALONE = Teams(1, 0, 1, 0, None, None)  # type: ignore[arg-type]
STEP_TOLERANCE = 0.1
"""Of `step_error`. On a CPU, rounding to bf16 alone gives about 0.01."""
_FIRST_WORD, _MOST_TOKENS = 5, 1 << 14


class Trial:
    def __init__(
        self,
        model: Bert,
        device: torch.device,
        precision: str,
        replays: bool = False,
        **flags: Any,
    ) -> None:
        config = build(TrainConfig, {"input_file": "", "output_dir": Path()} | flags)
        teams = split(config.num_teams) if config.num_teams > 1 else ALONE
        configure_runtime(config.runtime, device)
        self.model, self.dims = model, ParallelDims(teams, device, replays=replays)
        models = TeamModels([model.config] * teams.num_teams, None)
        self.module = build_train_module(model, config, models, self.dims, precision)

    def batch(self, rows: Rows) -> StepBatch:
        batch = Batch.pack(*rows)
        flops = training_flops(self.model.config, batch)
        if self.dims.replays:
            batch = Shapes(rows.size, rows.input_ids.shape[1], pairs=True).padded(batch)
        return StepBatch([batch.to(self.dims.device)], (), flops)


def step_error(
    config: BertConfig,
    device: torch.device,
    precision: str,
    execution: Execution,
    tokens: int,
    **flags: Any,
) -> float:
    """How far three steps of this `execution` are from the reference's, run eagerly in fp32.

    That is the largest relative error in a loss, or in a matrix's mean gradient. The model has two
    layers and no dropout, so this also compiles the kernels that peers and evaluations will need.
    It leaves those kernels chosen. `torch.compile` tunes them for the first batch that it sees, so
    give about as many `tokens` as a real one has.
    """
    rates = {each.name: 0.0 for each in dataclasses.fields(config) if "dropout" in each.name}
    config = dataclasses.replace(config, num_hidden_layers=2, **rates)  # type: ignore[arg-type]
    length = min(96, config.max_length)
    shape = max(4, min(tokens, _MOST_TOKENS) // length), length, config.vocab_size
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = build_model(config)

    def results(ops: Ops, precision: str, replays: bool) -> list[Tensor]:
        choose_ops(device, ops)
        trial = Trial(copy.deepcopy(model), device, precision, replays, loss_scale=128.0, **flags)
        batches = [trial.batch(random_rows(seed, *shape, 0.2)) for seed in range(3)]
        losses = [trial.module.step(batch, 1e-5).losses for batch in batches]
        trial.module.loss_on(batches[0].micro_batches[0])
        state = trial.module.optimizer.state_dict()
        return losses + [state[k] for k in state if state[k].ndim > 1 and "exp_avg_sq" not in k]

    right = results(Ops(), "fp32", False)
    pairs = zip(results(execution.ops(device), precision, execution.replayed), right, strict=True)
    errors = torch.stack([((a - b).norm() / b.norm()).float() for a, b in pairs])
    return float(errors.nan_to_num(torch.inf).max())


def random_rows(seed: int, size: int, length: int, vocab_size: int, padding: float = 0.0) -> Rows:
    """With 15% masked. `padding` is the mean share of a row that is empty, up to a half."""
    rng = np.random.default_rng(seed)
    spread = (np.arange(size) + rng.uniform(0.3, 0.7, size)) / size
    lengths = np.rint(length * (1 - 2 * padding * spread)).astype(int)
    real = np.arange(length) < lengths[:, None]
    words = (vocab_size - _FIRST_WORD) ** rng.random((size, length))  # A few are common.
    tokens = (_FIRST_WORD + words.astype(int)) * real
    labels = np.full_like(tokens, -1)
    for row, count in enumerate(lengths):
        masked = 1 + rng.choice(count - 1, round(0.15 * count), replace=False)
        labels[row, masked], tokens[row, masked] = tokens[row, masked], _FIRST_WORD - 1
    segments = ((np.arange(length) >= lengths[:, None] // 2) & real).astype(int)
    return Rows(tokens, segments, lengths, labels, rng.integers(0, 2, size))

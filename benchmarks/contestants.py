"""The training steps that `throughput.py` compares. Each is built in a process of its own."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import codistill
from codistill.bert.batch import Batch
from codistill.bert.config import BertConfig, read_config
from codistill.bert.model import build_model
from codistill.data.rows import Rows
from codistill.recipes import find_preset
from codistill.training.layout import Layout
from codistill.training.learner import Learner
from codistill.training.models import Models
from codistill.training.options import TrainOptions
from codistill.training.partners import Partners
from codistill.training.precision import autocast

Step = Callable[[Rows], None]
RATE = 1e-4


class Work(NamedTuple):
    model: str
    batch_size: int
    length: int
    padding: float
    """The mean share of each row that is padding."""

    @property
    def config(self) -> BertConfig:
        return read_config(find_preset(Path(self.model), ".json", "model"), vocab_size=30522)

    def rows(self, seed: int) -> Rows:
        """Random tokens with 15% masked. Lengths are spread evenly, and shaken a little."""
        rng = np.random.default_rng(seed)
        size, length = self.batch_size, self.length
        spread = (np.arange(size) + rng.uniform(0.3, 0.7, size)) / size
        lengths = np.rint(length * (1 - 2 * self.padding * spread)).astype(int)
        real = np.arange(length) < lengths[:, None]
        tokens = rng.integers(1000, self.config.vocab_size, (size, length)) * real
        labels = np.full_like(tokens, -1)
        for row, count in enumerate(lengths):
            masked = 1 + rng.choice(count - 1, round(0.15 * count), replace=False)
            labels[row, masked], tokens[row, masked] = tokens[row, masked], 103
        segments = ((np.arange(length) >= lengths[:, None] // 2) & real).astype(int)
        return Rows(tokens, segments, lengths, labels, rng.integers(0, 2, size))


def learner_for(work: Work, precision: str, device: torch.device, **flags: Any) -> Learner:
    options = TrainOptions(input_file="", output_dir=Path(), optimizer="adam", **flags)
    layout = Layout(codistill.split(options.team_count), device)
    partners = Partners(options, Models([work.config] * options.team_count, None))
    return Learner(build_model(work.config), layout, options, precision, partners)


def ours(work: Work, codistilling: bool, precision: str, device: torch.device) -> Step:
    """The trainer's own step, with clipping. Codistilling, it needs a second rank to swap with."""
    mode = "original" if codistilling else "none"
    learner = learner_for(
        work, precision, device, online_distillation=mode, distillation_steps=1 << 30
    )

    def step(rows: Rows) -> None:
        learner.step([Batch.pack(*rows).to(device)], RATE)

    return step


def stock(work: Work, codistilling: bool, precision: str, device: torch.device) -> Step:
    """transformers' BertForPreTraining with SDPA and fused AdamW, and no clipping."""
    import transformers

    config = transformers.BertConfig(**work.config.to_json(), attn_implementation="sdpa")
    model = transformers.BertForPreTraining(config).to(device).train()
    peer = copy.deepcopy(model).eval().requires_grad_(False) if codistilling else None
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step(rows: Rows) -> None:
        tokens, segments, lengths, labels, pairs = (torch.tensor(a, device=device) for a in rows)
        real = torch.arange(work.length, device=device) < lengths[:, None]
        inputs = {"input_ids": tokens, "token_type_ids": segments, "attention_mask": real}
        masked = labels >= 0
        with autocast(device, precision):
            own = model(**inputs, labels=labels.where(masked, -100), next_sentence_label=pairs)
            loss = own.loss
            if peer is not None:
                theirs = peer(**inputs)
                loss = loss + _kl(own.prediction_logits[masked], theirs.prediction_logits[masked])
                loss = loss + _kl(own.seq_relationship_logits, theirs.seq_relationship_logits)
                del theirs
        del own
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _kl(own: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    logs = theirs.float().log_softmax(1), own.float().log_softmax(1)
    return F.kl_div(*logs, log_target=True, reduction="batchmean")

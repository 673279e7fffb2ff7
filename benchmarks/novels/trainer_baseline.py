"""transformers' Trainer with tuned AdamW, on the model and text of a run of `codistill train`.

Its settings are the best of 20 trials of 1,000 steps. To help it further, the model predicts only
the masked tokens, and it has our loader and our settings for the allocator.
"""

import json
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from codistill.cli.train import parse_train_config
from codistill.data.loader import Request
from codistill.data.rows import Rows
from codistill.distributed.host import reuse_freed_memory
from codistill.distributed.teams import accelerator
from codistill.job.text import with_prepared_text
from codistill.spec.run import RunSpec, build_run_spec

MASKING = "--masked_lm_prob=0.4", "--extra_masking=0"
WARMUP, COOLDOWN, EVALUATIONS = 0.2, 0.4, 10


def as_inputs(rows: Rows, device: torch.device | None = None) -> dict[str, torch.Tensor]:
    arrays = {
        "input_ids": rows.input_ids,
        "attention_mask": np.arange(rows.input_ids.shape[1]) < rows.lengths[:, None],
        "labels": np.where(rows.labels < 0, -100, rows.labels),
    }
    return {name: torch.from_numpy(values).long().to(device) for name, values in arrays.items()}


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        samples, config = self.spec.samples(), self.spec.config
        size = config.data.train_batch_size
        return (as_inputs(samples.read(Request(config.seed, n * size, size))) for n in count())


class Clock(transformers.TrainerCallback):
    """The schedule follows the time, which leaves out the evaluations."""

    def __init__(self, spec: RunSpec, seconds: float) -> None:
        self.spec, self.budget, self.seconds = spec, seconds, 0.0
        self.curve: list[dict[str, float]] = []

    def rate_factor(self, step: int) -> float:
        done = self.seconds / self.budget
        return max(0, min(done / WARMUP, 1, (1 - done) / COOLDOWN))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.since = time.monotonic()

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.seconds += time.monotonic() - self.since
        if self.seconds >= self.budget * (len(self.curve) + 1) / EVALUATIONS:
            model, spec = given["model"].eval(), self.spec
            losses = [float(model(**as_inputs(rows, args.device)).loss) for rows in spec.held_out]
            loss = np.average(losses, weights=[(rows.labels >= 0).sum() for rows in spec.held_out])
            rows = state.global_step * spec.config.data.train_batch_size
            tokens = rows * spec.data.tokens_per_sample
            self.curve.append({"tokens": tokens, "seconds": self.seconds, "loss": float(loss)})
            print(self.curve[-1], flush=True)
        control.should_training_stop = len(self.curve) == EVALUATIONS
        self.since = time.monotonic()


def train(flags: list[str], ours: Path, output: Path, rate: float, seconds: float) -> None:
    """`ours` is the run that `flags` made. `output` gets the model and `curve.json`."""
    config = parse_train_config([*flags, *MASKING, f"--output_dir={output / 'text'}"])
    spec = build_run_spec(with_prepared_text(config), 1, accelerator())
    reuse_freed_memory()
    transformers.set_seed(config.seed)
    shape = transformers.AutoConfig.from_pretrained(ours / "model", sparse_prediction=True)
    shape.initializer_range = 0.06 * (128 / shape.hidden_size) ** 0.5
    model = transformers.AutoModelForMaskedLM.from_config(shape).to(accelerator())
    arguments = transformers.TrainingArguments(
        output,
        max_steps=1 << 30,
        per_device_train_batch_size=1,
        optim="adamw_torch_fused",
        learning_rate=rate,
        adam_beta1=0.8,
        adam_beta2=0.98,
        weight_decay=0.1,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
        use_cpu=accelerator().type == "cpu",
        bf16=spec.precision == "bf16",
    )
    clock = Clock(spec, seconds)
    parts: dict[str, Any] = {"train_dataset": Batches(spec), "data_collator": lambda one: one[0]}
    trainer = transformers.Trainer(model, arguments, callbacks=[clock], **parts)
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, clock.rate_factor)
    trainer.train()
    model.save_pretrained(output / "model")
    transformers.AutoTokenizer.from_pretrained(ours / "model").save_pretrained(output / "model")
    (output / "curve.json").write_text(json.dumps(clock.curve))

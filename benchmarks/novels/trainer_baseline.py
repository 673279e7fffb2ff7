"""Train with transformers' Trainer, on the model and batches that `codistill train` would use.

It takes that command's flags for AdamW, and prints a row for the table of `trials.py`. The model
predicts only the masked tokens, and its batches come ready masked, both of which help it.
"""

import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
import transformers

from codistill.cli.train import parse_train_config
from codistill.data.loader import Request
from codistill.data.rows import Rows
from codistill.spec.run import RunSpec, build_run_spec


def as_inputs(rows: Rows) -> dict[str, torch.Tensor]:
    arrays = {
        "input_ids": rows.input_ids,
        "attention_mask": np.arange(rows.input_ids.shape[1]) < rows.lengths[:, None],
        "labels": np.where(rows.labels < 0, -100, rows.labels),
    }
    return {name: torch.from_numpy(values).long() for name, values in arrays.items()}


class Evaluations(transformers.TrainerCallback):
    """The held-out loss by step, and the time without it."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec, self.curve, self.seconds = spec, dict[int, float](), 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.since = time.monotonic()

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        step, model = state.global_step, given["model"]
        if step == state.max_steps or step % (self.spec.config.eval.eval_steps or step + 1) == 0:
            self.seconds += time.monotonic() - self.since
            losses = [float(model.eval()(**as_inputs(rows)).loss) for rows in self.spec.held_out]
            masks = [(rows.labels >= 0).sum() for rows in self.spec.held_out]
            self.curve[step], self.since = np.average(losses, weights=masks), time.monotonic()


def main(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = parse_train_config([*flags, f"--output_dir={scratch}", "--eval_batch_size=128"])
        spec = build_run_spec(config, 1, torch.device("cpu"))
        size, steps = config.data.train_batch_size, config.schedule.max_steps
        samples = spec.samples()
        batches = [
            as_inputs(samples.read(Request(config.seed, n * size, size))) for n in range(steps)
        ]
        transformers.set_seed(config.seed)
        settings = spec.models.configs[0].to_json() | {"pad_token_id": 0, "sparse_prediction": True}
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=1,
            optim="adamw_torch_fused",
            learning_rate=float(config.schedule.learning_rate),
            warmup_steps=round(config.schedule.warmup_proportion * steps),
            adam_beta1=config.optimizer.beta1,
            adam_beta2=config.optimizer.beta2,
            weight_decay=config.optimizer.weight_decay,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
            bf16=config.precision.name == "bf16",
        )
        if flat := config.schedule.flat_steps:
            arguments.lr_scheduler_type = "warmup_stable_decay"
            arguments.lr_scheduler_kwargs = {
                "num_decay_steps": steps - flat[-1],
                "decay_type": "linear",
            }
        model = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**settings))
        found = Evaluations(spec)
        parts: dict[str, Any] = {"train_dataset": batches, "data_collator": lambda one: one[0]}
        transformers.Trainer(model, arguments, callbacks=[found], **parts).train()
    curve = " ".join(f"{step}:{loss:.3f}" for step, loss in found.curve.items())
    print(f"{found.curve[steps]:.4f},,{found.seconds:.1f},0,{curve},Trainer {' '.join(flags)}")


if __name__ == "__main__":
    main(sys.argv[1:])

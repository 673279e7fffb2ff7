"""Speed and peak memory of a step of a published model, against transformers' masked-LM step.

Both train the same weights on the same masked rows of real text, and take turns step by step.
Each has its own process, so that its peak memory is its own. On a CPU each has one thread and is
timed by its CPU time, so that other work on the machine matters little.
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice, product
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import transformers
from throughput import spread
from work import RATE, trial_of
from xopen import xopen

from codistill.checkpoint.loading import open_model
from codistill.data.rows import Rows
from codistill.distributed.teams import accelerator
from codistill.optim.precision import autocast

Inputs = dict[str, np.ndarray]
"""What transformers' collator makes: `input_ids`, `attention_mask` and `labels`."""
Step = Callable[[Inputs], float]
"""One update, which returns its loss."""
WARM_UP = 2


def ours(name: str, precision: str, device: torch.device) -> Step:
    trial = trial_of(open_model(name).model().train(), precision, device)

    def step(inputs: Inputs) -> float:
        tokens, lengths = inputs["input_ids"], inputs["attention_mask"].sum(1)
        batch = trial.batch(Rows(tokens, 0 * tokens, lengths, inputs["labels"], 0 * lengths))
        return trial.module.step(batch, RATE).losses[0].item()

    return step


def theirs(name: str, precision: str, device: torch.device) -> Step:
    """What Trainer does by default: SDPA, the model's own loss, clipping and fused AdamW."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step(inputs: Inputs) -> float:
        with autocast(device, precision):
            loss = model(**{k: torch.tensor(v, device=device) for k, v in inputs.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def batches(text: Path, name: str, rows: str, size: int, length: int) -> Iterator[Inputs]:
    """Each file in turn gives one batch, from its middle."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, return_tensors="np")
    np.random.seed(0)
    for path in sorted(text.glob("*.txt*")):
        with xopen(path, encoding="utf-8") as file:
            lines = list(filter(None, map(str.strip, file)))
        lines = lines[len(lines) // 2 :]
        if rows == "paragraphs":
            ids = tokenizer(lines[:size], truncation=True, max_length=length).input_ids
        else:
            stream = chain.from_iterable(
                tokenizer.encode(line, add_special_tokens=False, verbose=False) for line in lines
            )
            first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
            ids = [[first, *islice(stream, length - 2), last] for _ in range(size)]
        yield dict(collate([{"input_ids": row} for row in ids]))


def clocks(device: torch.device) -> np.ndarray:
    """Seconds with and without the kernel's share, which is mostly page faults."""
    if device.type != "cpu":
        return np.full(2, time.perf_counter())
    used = resource.getrusage(resource.RUSAGE_SELF)
    return np.array([used.ru_utime + used.ru_stime, used.ru_utime])


def serve(pipe: Connection, build: Callable[..., Step], name: str, precision: str) -> None:
    """Answer each batch with a step's times and loss, and None with the peak memory."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = accelerator()
    step = build(name, precision, device)
    while (inputs := pipe.recv()) is not None:
        start = clocks(device)
        loss = step(inputs)  # Reading the loss waits for the device.
        pipe.send((*(clocks(device) - start), loss))
    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send(host_peak if device.type == "cpu" else torch.accelerator.max_memory_allocated())


def compare(name: str, precision: str, data: list[Inputs]) -> list[str]:
    context, pipes = get_context("spawn"), []
    for build in (ours, theirs):
        near, far = context.Pipe()
        context.Process(target=serve, args=(far, build, name, precision), daemon=True).start()
        far.close()  # Otherwise a contestant's death would go unnoticed.
        pipes.append(near)

    def ask(inputs: Inputs | None) -> Iterator:
        for pipe in pipes:
            pipe.send(inputs)
            yield pipe.recv()

    results = np.array([list(ask(inputs)) for inputs in data])[WARM_UP:]
    (own, other), (own_user, other_user), losses = results.T
    real = [inputs["attention_mask"] for inputs in data[WARM_UP:]]
    return [
        f"{1 - sum(mask.sum() for mask in real) / sum(mask.size for mask in real):.0%}",
        f"{statistics.median(mask.sum() / t for mask, t in zip(real, own, strict=True)):,.0f}",
        spread(list(other / own), "{:.2f}×"),
        spread(list(other_user / own_user), "{:.2f}×"),
        " / ".join(f"{peak / 2**30:.1f}" for peak in ask(None)),
        " / ".join(f"{loss:.2f}" for loss in losses.mean(1)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a folder of .txt files, perhaps compressed, a paragraph a line")
    add("--models", nargs="+", default=["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
    kinds, about = ["full", "paragraphs"], "text cut into full rows, or a paragraph in each row"
    add("--rows", nargs="+", choices=kinds, default=kinds, help=about)
    add("--precision", choices=["fp32", "bf16"], default="fp32")
    add("--batch_size", type=int, default=8)
    add("--length", type=int, default=128, help="the most tokens in a row")
    add("--steps", type=int, default=5, help="timed steps for each contestant")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    wanted = WARM_UP + options.steps
    print(f"{options.precision} on {accelerator().type}; pairs are ours / transformers'\n")
    print(
        "| Model | Rows | Padding | Our tokens/s | Speed-up | In user time | Peak GiB | Mean loss |"
    )
    print("|---" * 8 + "|")
    for name, rows in product(options.models, options.rows):
        every = batches(options.text, name, rows, options.batch_size, options.length)
        if len(data := list(islice(every, wanted))) < wanted:
            parser.error(f"{options.text} needs a .txt file for each of the {wanted} steps")
        print(
            "|", " | ".join([name, rows, *compare(name, options.precision, data)]), "|", flush=True
        )


if __name__ == "__main__":
    main()

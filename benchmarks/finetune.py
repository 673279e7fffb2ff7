"""`codistill finetune` beside transformers' Trainer: the same task, settings and precision.

Trainer pads each batch only to its longest row. Each run is a new process with one thread. Its
time covers tokenizing, building the model, training and predicting, but not imports or saving.
The same command again goes on from where it was stopped.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from codistill.checkpoint.loading import open_model
from codistill.eval.progress import Progress
from codistill.experiments.scoring import build_finetuner
from codistill.finetuning.config import FinetuneConfig, TaskConfig
from codistill.finetuning.measuring import measure
from codistill.finetuning.tasks import Split, Task, read_task
from codistill.storage.hub import locate

FILES = {
    "banking77": ("train.csv", "test.csv"),
    "wnut17": ("wnut17train.conll", "emerging.dev.conll"),
}
Contestant = Callable[[str, Task, FinetuneConfig, int], Callable[[], float]]
"""It trains, and returns the function that evaluates."""


def ours() -> Contestant:
    import torch._dynamo  # noqa: F401  An optimizer imports it, which Trainer's imports have done.

    def run(model: str, task: Task, config: FinetuneConfig, seed: int) -> Callable[[], float]:
        finetuner = build_finetuner(open_model(model), config)
        trained = finetuner.train(task, seed, Progress("", verbose=False))
        return lambda: measure(task, finetuner.predict(trained, task))[task.metric]

    return run


def theirs() -> Contestant:
    import transformers as hf
    from seqeval.metrics import f1_score
    from sklearn.metrics import accuracy_score
    from transformers import (
        AutoTokenizer,
        BertForSequenceClassification,
        BertForTokenClassification,
        Trainer,
    )

    def run(model: str, task: Task, config: FinetuneConfig, seed: int) -> Callable[[], float]:
        hf.set_seed(seed)
        tokenizer, names = AutoTokenizer.from_pretrained(model), task.label_names
        tagging = task.kind == "tagging"

        def encode(split: Split) -> list[dict[str, Any]]:
            texts = split.texts if tagging else [text for (text,) in split.texts]
            encoded = tokenizer(texts, is_split_into_words=tagging, truncation=True)
            rows = []
            for at, label in enumerate(split.labels):
                if tagging:
                    words = encoded.word_ids(at)
                    target: Any = [
                        -100 if word in (None, before) else names.index(label[word])
                        for before, word in zip([None, *words], words, strict=False)
                    ]
                else:
                    target = names.index(label)
                rows.append({key: encoded[key][at] for key in encoded} | {"labels": target})
            return rows

        train, held_out = encode(task.train), encode(task.eval)
        steps = config.steps(len(train))
        kind = BertForTokenClassification if tagging else BertForSequenceClassification
        collator = hf.DataCollatorForTokenClassification if tagging else hf.DataCollatorWithPadding
        with tempfile.TemporaryDirectory() as folder:
            arguments = hf.TrainingArguments(
                folder,
                max_steps=steps,
                learning_rate=config.learning_rate,
                warmup_steps=round(config.warmup_proportion * steps),
                weight_decay=config.weight_decay_rate,
                per_device_train_batch_size=config.train_batch_size,
                per_device_eval_batch_size=config.train_batch_size,
                bf16=config.precision == "bf16",
                use_cpu=True,
                seed=seed,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            network = kind.from_pretrained(model, num_labels=len(names))
            trainer = Trainer(network, arguments, collator(tokenizer), train)
            trainer.train()

        def evaluate() -> float:
            logits, labels, _ = trainer.predict(held_out)
            if not tagging:
                return accuracy_score(labels, logits.argmax(-1))
            truth, guesses = (
                [[names[n] for n in row[kept >= 0]] for row, kept in zip(ids, labels, strict=True)]
                for ids in (labels, logits.argmax(-1))
            )
            return f1_score(truth, guesses)

        return evaluate

    return run


CONTESTANTS = {"codistill": ours, "Trainer": theirs}


def trial(options: argparse.Namespace, name: str, contestant: str, seed: str) -> None:
    train, held_out = (options.tasks / name / file for file in FILES[name])
    task = read_task(TaskConfig(train_file=train, eval_file=held_out))
    config = FinetuneConfig(
        learning_rate=options.learning_rate,
        max_steps=options.max_steps,
        precision=options.precision,
    )
    run, model = CONTESTANTS[contestant](), str(locate(options.model))
    cpu, wall = time.process_time(), time.perf_counter()
    evaluate = run(model, task, config, int(seed))
    times = {"training": time.process_time() - cpu}
    score = evaluate()
    times |= {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
    (options.work / f"{name}.{contestant}.{seed}.json").write_text(
        json.dumps({"score": score, **times})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="a folder that holds banking77 and wnut17")
    parser.add_argument("work", type=Path, help="a folder for the results of these settings")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--max_steps", type=int, default=100)
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16"])
    parser.add_argument("--seeds", nargs="+", default=["1", "2", "3"])
    parser.add_argument("--trial", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial:
        return trial(options, *options.trial)
    options.work.mkdir(parents=True, exist_ok=True)
    env = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    runs: dict[tuple[str, str], list[dict[str, float]]] = {}
    for seed, name, contestant in product(options.seeds, FILES, CONTESTANTS):
        if not (path := options.work / f"{name}.{contestant}.{seed}.json").exists():
            command = [sys.executable, *sys.argv, "--trial", name, contestant, seed]
            subprocess.run(command, env=env, check=True)
        runs.setdefault((name, contestant), []).append(json.loads(path.read_text()))
    print("| Task | Trained by | Each seed | Mean | CPU s, training | CPU s, all | Wall s, all |")
    print("|---" * 7 + "|")
    for (name, contestant), each in runs.items():
        means = {key: statistics.mean(run[key] for run in each) for key in each[0]}
        seeds = ", ".join(f"{100 * run['score']:.1f}" for run in each)
        seconds = " | ".join(f"{means[key]:.1f}" for key in ("training", "cpu", "wall"))
        print(f"| {name} | {contestant} | {seeds} | {100 * means['score']:.1f} | {seconds} |")


if __name__ == "__main__":
    main()

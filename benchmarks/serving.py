"""Time a teacher in transformers beside its student in ONNX, in fp32 and in int8, on the CPU.

    python benchmarks/serving.py TEACHER STUDENT

STUDENT is exported first, unless it is a folder that `codistill export --int8` wrote. Each
contestant gets the same batches, of texts of like length, and the same number of threads, which
OMP_NUM_THREADS sets. Tokenising is not timed. They take turns, and each one's best round counts.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from codistill.checkpoint.export import export
from codistill.checkpoint.loading import open_model
from codistill.checkpoint.onnx_check import open_session
from codistill.checkpoint.onnx_export import FP32_FILE, INT8_FILE
from codistill.data.text.sample import sample_documents
from codistill.storage.files import read_json

Texts = Sequence[str] | Sequence[tuple[str, str]]
Batch = dict[str, np.ndarray]


def onnx_outputs(
    folder: Path, texts: Texts, int8: bool = False, batch_size: int = 32
) -> list[np.ndarray]:
    """Each text's or pair's logits or embedding. A tagger's have a row for each token."""
    session = open_session(folder / (INT8_FILE if int8 else FP32_FILE))
    found: dict[int, np.ndarray] = {}
    for chosen, batch in batches(folder, texts, batch_size):
        rows = zip(chosen, session.run(None, batch)[-1], batch["attention_mask"], strict=True)
        found |= {at: row[mask == 1] if row.ndim == 2 else row for at, row, mask in rows}
    return [found[at] for at in range(len(texts))]


def batches(folder: Path, texts: Texts, size: int) -> list[tuple[list[int], Batch]]:
    """Texts of like length go together. Each batch comes with their places in `texts`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = folder / "sentence_bert_config.json"
    longest = read_json(settings).get("max_seq_length") if settings.exists() else None
    encoded = tokenizer(list(texts), truncation=True, max_length=longest)
    order = sorted(range(len(texts)), key=lambda at: len(encoded["input_ids"][at]))
    result = []
    for chosen in (order[start : start + size] for start in range(0, len(order), size)):
        rows = {name: [column[at] for at in chosen] for name, column in encoded.items()}
        result.append((chosen, dict(tokenizer.pad(rows, return_tensors="np"))))
    return result


def in_transformers(name: str) -> Callable[[Batch], Any]:
    """An embedder's pooling is left out, which favours the teacher a little."""
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    return lambda batch: model(**{key: torch.from_numpy(each) for key, each in batch.items()})


def in_onnx(path: Path) -> Callable[[Batch], Any]:
    session = open_session(path)
    return lambda batch: session.run(None, batch)


def default_texts(student: Path, count: int) -> Texts:
    """English sentences, or pairs of them for a model that gives one score."""
    texts = list(islice(chain.from_iterable(sample_documents()), 2 * count))
    pairs = len(read_json(student / "config.json").get("id2label", ())) == 1
    return list(zip(texts[:count], texts[count:], strict=True)) if pairs else texts[:count]


@torch.inference_mode()
def compare(teacher: str, student: Path, texts: Texts, sizes: Sequence[int], rounds: int) -> None:
    contestants = {
        "teacher in transformers": in_transformers(teacher),
        "student in ONNX, fp32": in_onnx(student / FP32_FILE),
        "student in ONNX, int8": in_onnx(student / INT8_FILE),
    }
    for size in sizes:
        inputs = [batch for _, batch in batches(student, texts, size)]
        tokens = sum(batch["attention_mask"].sum() for batch in inputs) / len(texts)
        print(f"batch {size}, {tokens:.0f} tokens a text, threads {torch.get_num_threads()}")
        best = dict.fromkeys(contestants, float("inf"))
        for _ in range(rounds):
            for name, run in contestants.items():
                start = time.perf_counter()
                for batch in inputs:
                    run(batch)
                best[name] = min(best[name], time.perf_counter() - start)
        for name, seconds in best.items():
            speed = best["teacher in transformers"] / seconds
            print(f"  {name:25}{1e3 * seconds / len(texts):8.2f} ms a text{speed:7.1f}x")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher")
    parser.add_argument("student")
    parser.add_argument("--text", type=Path, help="a text on each line, or a pair with a tab")
    parser.add_argument("--count", type=int, default=128, help="how many texts to time")
    parser.add_argument("--batch_size", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        if not ((student := Path(args.student)) / INT8_FILE).exists():
            print(*export(open_model(args.student), student := Path(scratch), int8=True), sep="\n")
        texts: Any = default_texts(student, args.count)
        if args.text:
            lines = args.text.read_text().splitlines()[: args.count]
            texts = [tuple(line.split("\t", 1)) if "\t" in line else line for line in lines]
        compare(args.teacher, student, texts, args.batch_size, args.rounds)


if __name__ == "__main__":
    main()

"""`codistill distill` on four published teachers, beside the loops that a user would write instead.

    python benchmarks/shipped.py CASE TASKS CORPUS WORK [flags of distill]
    python benchmarks/shipped.py CASE TASKS CORPUS WORK --contestant plain --rows 8000

No contestant sees a label. Each prints its score and its time, without that of scoring.
The recipe of sentence-transformers needs the `datasets` package.
"""

import argparse
import copy
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr

from codistill.checkpoint.loading import SavedModel
from codistill.cli import main as codistill
from codistill.data.text.documents import read_documents, sentences_of
from codistill.finetuning.config import TaskConfig
from codistill.finetuning.tasks import Task, read_task
from codistill.metrics.jsonl import metrics_path, rows_until
from codistill.models.build import build_model
from codistill.models.families import BertConfig
from codistill.spec import models

CASES = {
    "classifier": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 2, "sst2"),
    "embedder": ("sentence-transformers/all-MiniLM-L12-v2", 4, "stsb"),
    "tagger": ("dslim/bert-base-NER", 4, None),
    "ranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", 3, None),
}
BATCH = 64


def task_in(folder: Path) -> Task:
    return read_task(TaskConfig(train_file=folder / "train.tsv", eval_file=folder / "dev.tsv"))


def texts_for(case: str, tasks: Path, corpus: Path) -> list[str]:
    """Lines of text, in a random order. The ranker's are pairs, with a tab between."""

    def sentences(name: str) -> list[str]:
        return [text for row in task_in(tasks / name).train.texts for text in row]

    paragraphs = (
        each.replace(" @-@ ", "-").replace("<unk> ", "")
        for file in (corpus / "wiki").iterdir()
        for document in read_documents(file, "auto", "text")
        for each in document.paragraphs
    )
    wiki = [sentence for each in paragraphs for sentence in sentences_of(each, "paragraphs")]
    if case == "ranker":
        lines = ["\t".join(pair) for pair in task_in(tasks / "stsb").train.texts]
    elif case == "tagger":  # One of each pair, so that no held-out sentence has a paraphrase.
        lines = wiki + sentences("mrpc")[::2]
    elif case == "classifier":
        lines = sentences("sst2")
    else:
        web = tasks / "ud_ewt" / "en_ewt-ud-train.conllu.gz"
        words = read_task(TaskConfig(train_file=web, eval_file=web)).train.texts
        lines = sentences("stsb") + wiki + list(map(" ".join, words))
    lines = list(dict.fromkeys(lines))
    random.Random(0).shuffle(lines)
    return lines


def cut(teacher: Any, layers: Sequence[int]) -> Any:
    student = copy.deepcopy(teacher)
    stack = next(each for each in student.modules() if isinstance(each, torch.nn.ModuleList))
    for at in reversed(range(len(stack))):
        if at not in layers:
            del stack[at]
    return student


def plain(name: str, layers: Sequence[int], rate: float, lines: list[str], task: Task) -> float:
    """One pass with transformers' models, each batch padded to its longest row."""
    import transformers

    embeds = task.kind == "regression"
    kind = transformers.AutoModel if embeds else transformers.AutoModelForSequenceClassification
    teacher, tokenizer = (
        kind.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    student, start = cut(teacher, layers).train(), time.process_time()

    def outputs(model: Any, texts: Sequence[str]) -> torch.Tensor:
        inputs = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        found = model(**inputs)[0]
        return F.normalize((found * inputs.attention_mask[..., None]).sum(1)) if embeds else found

    steps = -(-len(lines) // BATCH)
    optimizer = torch.optim.AdamW(student.parameters(), rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for texts in (lines[at : at + BATCH] for at in range(0, len(lines), BATCH)):
        with torch.no_grad():
            theirs = outputs(teacher, texts)
        own = outputs(student, texts)
        if embeds:
            (own - theirs).norm(dim=1).mean().backward()
        else:
            F.cross_entropy(own / 2, (theirs / 2).softmax(1)).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"trained in {time.process_time() - start:.0f} s")
    student.eval().requires_grad_(False)
    columns = [
        torch.cat([outputs(student, column[at : at + 8]) for at in range(0, len(column), 8)])
        for column in zip(*task.eval.texts, strict=True)
    ]
    if embeds:
        return spearmanr(F.cosine_similarity(columns[0], columns[1]), task.eval.labels)[0]
    return float(
        (columns[0].argmax(1) == torch.tensor([*map(int, task.eval.labels)])).float().mean()
    )


def recipe(name: str, layers: Sequence[int], rate: float, lines: list[str], task: Task) -> float:
    """sentence-transformers' own: embed the text once, and then match that by squared error."""
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MSELoss

    teacher, start = st.SentenceTransformer(name), time.process_time()
    student = cut(teacher, layers)
    data = datasets.Dataset.from_dict({"text": lines, "label": teacher.encode(lines).tolist()})
    settings = st.SentenceTransformerTrainingArguments(
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=rate,
        warmup_steps=0.1,
        save_strategy="no",
        report_to="none",
    )
    st.SentenceTransformerTrainer(student, settings, data, loss=MSELoss(student)).train()
    print(f"trained in {time.process_time() - start:.0f} s")
    first, second = (student.encode(list(each)) for each in zip(*task.eval.texts, strict=True))
    return spearmanr((first * second).sum(1), task.eval.labels)[0]


def random_student(saved: SavedModel, config: BertConfig, _: object) -> SavedModel:
    return replace(saved, config=config, weights=build_model(config).state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=CASES)
    for name in ("tasks", "corpus", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--contestant", choices=["ours", "plain", "recipe"], default="ours")
    parser.add_argument("--rows", type=int, help="use only so many lines of the text")
    parser.add_argument("--layers", type=int, nargs="+", help="those that a baseline keeps")
    parser.add_argument("--rate", type=float, default=2e-4, help="a baseline's learning rate")
    parser.add_argument("--random", action="store_true", help="a narrow student starts afresh")
    args, flags = parser.parse_known_args()
    teacher, depth, task = CASES[args.case]
    lines = texts_for(args.case, args.tasks, args.corpus)[: args.rows]
    if args.contestant != "ours":
        if not (task and args.layers):
            parser.error("a baseline needs --layers, and the case classifier or embedder")
        torch.manual_seed(0)
        train = plain if args.contestant == "plain" else recipe
        score = train(teacher, args.layers, args.rate, lines, task_in(args.tasks / task))
        print(f"score {score:.4f}")
        return
    if args.random:
        models.narrowed = random_student  # type: ignore[assignment]
    args.work.mkdir(parents=True, exist_ok=True)
    (text := args.work / "text.txt").write_text("\n".join(lines) + "\n")
    flags = [f"--eval_file={args.tasks / task / 'dev.tsv'}", *flags] if task else flags
    run = args.work / "run"
    codistill(
        [
            "distill",
            teacher,
            f"--num_layers={depth}",
            f"--text={text}",
            f"--output_dir={run}",
            *flags,
        ]
    )
    *_, last = rows_until(metrics_path(run, 0), 1 << 62)
    print(f"trained in {last['elapsed_seconds']:.0f} s")


if __name__ == "__main__":
    main()

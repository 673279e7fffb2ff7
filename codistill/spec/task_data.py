"""The rows from which students learn their teacher's task, and those that they are tested on."""

import copy
import dataclasses
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from codistill.checkpoint.loading import SavedModel
from codistill.config.distill import DistillRunConfig
from codistill.data.text.documents import find_text_files
from codistill.errors import InputError
from codistill.finetuning.measuring import Tests
from codistill.finetuning.own_head import own_labels
from codistill.finetuning.rows import TokenRow, encode_split, encode_texts, with_labels
from codistill.finetuning.samples import TaskSamples
from codistill.finetuning.tasks import Split, Task, read_task
from codistill.finetuning.texts import Texts, as_pairs, hold_out, read_rows
from codistill.finetuning.variation import Variation
from codistill.models.build import build_meta_model
from codistill.spec.data import TrainingData

_LONGEST_ROW = 512


def open_task_data(config: DistillRunConfig, teacher: SavedModel, notes: list[str]) -> TrainingData:
    """`teacher` is as it was published."""
    encoder, files = _Encoder(config, teacher), config.labels
    task, names = None, teacher.task_head.labels if teacher.task_head else []
    if files.train_file or files.eval_file:
        task, names = _read_task(config, teacher, notes)
        if not config.origin("teacher_kind").by_user:
            encoder.reads_pairs = len(task.text_columns) == 2
    labelled = encoder.labelled(task, names) if task and files.train_file else []

    texts: list[Texts] = []
    if config.data.text:
        found = find_text_files(
            config.data.text, config.checkpoint.output_dir, config.data.encoding
        )
        texts = read_rows(found, config.task_files, config.data.text_key, notes)
        if not texts:
            raise InputError(f"--text {config.data.text[0]} holds no text")
    if task and files.eval_file:
        tested, count = encoder.split(task.eval), len(texts)
        unseen = {" ".join(row) for row in task.eval.texts}
        texts = [row for row in texts if " ".join(row) not in unseen]
        if not (texts or labelled):
            raise InputError(f"--text has no rows but those of --eval_file {files.eval_file}")
        if count > len(texts):
            notes.append(
                f"{count - len(texts):,} row(s) of --text are in --eval_file, and are left out"
            )
    elif texts:
        texts, held_out = hold_out(texts)
        tested = encoder.unlabelled(held_out, training=False)
    else:
        tested = [row for sample in labelled[9::10][:1000] for row in sample]
        del labelled[9 : 10 * 1000 : 10]

    samples = TaskSamples([*labelled, *([row] for row in encoder.unlabelled(texts, training=True))])
    about = (
        f"{samples.size:,} samples of {len(samples.ids):,} tokens, {len(labelled):,} with labels"
    )
    return TrainingData.of_task(
        samples, about, Tests(tested, task if files.eval_file else None, names)
    )


def with_varied_rows(data: TrainingData, teacher: SavedModel) -> TrainingData:
    """For a run of more than one epoch."""
    (source,), model = data.sources, build_meta_model(teacher.config)
    samples, words = copy.copy(source.samples), model.word_table
    assert isinstance(samples, TaskSamples) and teacher.vocabulary
    name = next(name for name, weight in model.named_parameters() if weight is words)
    embeddings = teacher.fitted(teacher.config)[name]
    samples.variation = Variation(samples.ids, source.max_length, teacher.vocabulary, embeddings)
    source = dataclasses.replace(source, samples=samples, about=f"{source.about}, varied afresh")
    return dataclasses.replace(data, sources=[source])


def _read_task(
    config: DistillRunConfig, teacher: SavedModel, notes: list[str]
) -> tuple[Task, list[str]]:
    """With the task's name for each of the teacher's classes."""
    how, head, kind = config.task_files, teacher.task_head, teacher.own_task().kind
    if kind in ("scores", "embedding"):
        how = dataclasses.replace(how, task_type="regression")
    task = read_task(how)
    if head is None:
        if len(task.text_columns) < 2:
            raise InputError(f"an embedder is scored on pairs, and {how.eval_file} has lone texts")
        return task, []
    numbers = set(map(str, range(len(head.labels))))
    unnamed = head.labels[0] == "LABEL_0" or numbers & set(head.labels)
    if task.kind != "regression" and set(task.label_names) <= numbers and not unnamed:
        task = read_task(dataclasses.replace(how, label_names=tuple(head.labels)))
        notes.append(
            f"the labels 0, 1 and so on are taken for the teacher's {', '.join(head.labels)}; "
            "if they stand for others, give --label_names"
        )
    notes.append(task.describe().partition("; ")[0])
    return task, own_labels(teacher, task, "give files that have the teacher's labels")


class _Encoder:
    """From texts to rows, as the teacher's own library would make them."""

    def __init__(self, config: DistillRunConfig, teacher: SavedModel) -> None:
        if teacher.vocabulary is None:
            raise InputError(f"{teacher.origin} has no tokenizer")
        self.vocabulary, self.shape = teacher.vocabulary, teacher.own_task()
        self.model = dataclasses.replace(teacher.config, task=self.shape)
        self.reads_pairs = config.students.teacher_kind == "cross_encoder"
        own = teacher.source_files.json("sentence_bert_config.json")
        usual = own.get("max_seq_length") or self.vocabulary.settings.get("model_max_length")
        length = config.data.max_seq_length or min(usual or _LONGEST_ROW, _LONGEST_ROW)
        self.max_length, self.lowers = min(length, self.model.max_length), own.get("do_lower_case")
        if self.max_length < 8:
            raise InputError(f"--max_seq_length must be at least 8, not {self.max_length}")
        extras = teacher.source_files.json("config_sentence_transformers.json")
        self.prompts = extras.get("prompts") or {}
        self.default_prompt = self.prompts.get(extras.get("default_prompt_name"), "")

    def split(self, split: Split) -> list[TokenRow]:
        if self.shape.kind != "tags":
            texts = [self._prompted(row, self.default_prompt) for row in split.texts]
            split = dataclasses.replace(split, texts=texts)
        return encode_split(split, self.model, self.vocabulary, self.max_length)

    def labelled(self, task: Task, names: list[str]) -> list[list[TokenRow]]:
        if task.kind == "regression":
            labels = np.array(task.train.labels)
            if self.shape.kind != "scores":  # They stand for a cosine, or for a probability.
                labels = (labels - labels.min()) / np.ptp(labels)
        else:
            numbers = {name: at for at, name in enumerate(names)}
            labels = np.array([numbers[label] for label in task.train.each_label()])
        return with_labels(self.split(task.train), labels.tolist())

    def unlabelled(self, rows: Sequence[Texts], training: bool) -> list[TokenRow]:
        if self.shape.kind in ("embedding", "tags"):
            rows = list(dict.fromkeys((text,) for row in rows for text in row))
        elif self.reads_pairs:
            rows = as_pairs(rows, varied=training)
        prompts = cycle(dict.fromkeys([self.default_prompt, *self.prompts.values()]))
        split = Split(Path("--text"), list(map(self._prompted, rows, prompts)), [])
        found = encode_texts(split, self.vocabulary, self.max_length, bool(self.model.token_types))
        if self.shape.kind != "tags" or training:
            return found
        continues = self.vocabulary.word_parts()[0]  # A word's tag is that of its first token.
        return [
            row._replace(marked=(1 + np.flatnonzero(~continues[row.ids[1:-1]])).tolist())
            for row in found
        ]

    def _prompted(self, texts: Sequence[str], prompt: str) -> list[str]:
        count = len(texts) if self.shape.kind == "embedding" else 1
        texts = [prompt * (at < count) + text for at, text in enumerate(texts)]
        return [text.lower() for text in texts] if self.lowers else list(texts)

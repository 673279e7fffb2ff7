"""Small made-up tasks that a tiny model can learn, in conftest's vocabulary."""

import csv
import json
import random

from conftest import WORDS

NAMES, OTHERS = WORDS[:3], WORDS[20:80:5]
CUES = {"=first": WORDS[100], "<b>second</b>": WORDS[120], "troisième": WORDS[60]}


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            table = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            table.writeheader()
            table.writerows(rows)
    return path


def _filler(rng):
    return rng.choices(OTHERS, k=rng.randint(1, 3))


def _classes(rng):
    label = rng.choice(list(CUES))
    return {"text": " ".join([CUES[label], *_filler(rng)]), "label": label}


def _scores(rng):
    level = rng.randrange(len(NAMES))
    pair = {"sentence1": " ".join([NAMES[level], *_filler(rng)]), "sentence2": _filler(rng)[0]}
    return pair | {"score": 100.5 + 10 * level}


def _tags(rng):
    before, name = _filler(rng), rng.choice(NAMES)
    return {"tokens": [*before, name], "tags": ["O"] * len(before) + ["B-name"]}


KINDS = {"classes": (_classes, ".csv"), "scores": (_scores, ".tsv"), "tags": (_tags, ".jsonl")}


def write_task(folder, kind):
    """The training file and the evaluation file."""
    (row, suffix), rng = KINDS[kind], random.Random(0)
    return [
        write_table(folder / f"{name}{suffix}", [row(rng) for _ in range(count)])
        for name, count in (("train", 96), ("dev", 24))
    ]


def write_pairs(folder, count=6):
    rng = random.Random(0)
    for name in ("agreement", "islands"):
        sentences = [" ".join(rng.choices(WORDS, k=rng.randint(2, 5))) for _ in range(2 * count)]
        pairs = zip(sentences[::2], sentences[1::2], strict=True)
        rows = [{"sentence_good": good, "sentence_bad": bad} for good, bad in pairs]
        write_table(folder / f"{name}.jsonl", rows)
    return folder

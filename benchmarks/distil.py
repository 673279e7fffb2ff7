"""Held-out loss of a tiny student of a pretrained BERT, beside the same student trained alone.

The teacher is cached once, for rows drawn at random from the corpus, and every run trains on
those rows. The same command again goes on from where it was stopped.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from codistill.data.rows import concatenate
from codistill.data.shards.hdf5 import Limits, append_rows
from codistill.data.shards.reader import Reader, find_shards
from codistill.distributed.host import available_cores
from codistill.storage.hub import locate
from codistill.storage.local import atomic

TEACHER = "google-bert/bert-base-uncased"


def run(*words: object) -> None:
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", *map(str, words)], env=env, check=True)


def prepare(corpus: Path, work: Path, rows: int) -> None:
    whole, drawn = work / "corpus", work / "drawn_training.hdf5"
    if not whole.exists():
        flags = "--recipe=distil", f"--vocab_file={locate(TEACHER) / 'vocab.txt'}"
        run("codistill", "prepare", corpus, f"--output_dir={whole}", *flags)
    if not drawn.exists():
        reader = Reader(find_shards(str(whole)).training, Limits(30522, 512, 2))
        every = concatenate(list(reader.in_order()))
        chosen = every.take(np.random.default_rng(0).permutation(every.size)[:rows])
        with atomic(drawn) as scratch:
            append_rows(scratch, chosen, slots=int((chosen.labels >= 0).sum(1).max()))
    launcher = "torch.distributed.run", "--standalone", f"--nproc-per-node={available_cores()}"
    run(*launcher, "-m", "codistill", "cache-teacher", TEACHER, f"--input_file={drawn}")


def held_out_loss(work: Path, name: str, seed: int, flags: list[str]) -> float:
    output = work / "runs" / f"{name.replace(' ', '-')}.{seed}"
    data = f"--input_file={work / 'drawn_training.hdf5'}", f"--eval_dir={work / 'corpus'}"
    recipes = "--recipe=distil", f"--recipe={Path(__file__).with_name('adamw.toml')}"
    common = *recipes, f"--vocab_file={work / 'corpus' / 'vocab.txt'}", "--num_workers=0"
    run("codistill", "train", *common, *data, f"--output_dir={output}", f"--seed={seed}", *flags)
    return json.loads((output / "metrics.0.jsonl").read_text().splitlines()[-1])["eval_mlm_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path, help="a folder for the shards, the cache and the runs")
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    work = options.work
    prepare(options.corpus, work, options.rows)
    students = {
        "distilled": [f"--teacher_cache={work / 'teacher-cache'}"],
        "alone": ["--no_dynamic_masking"],
        "alone with fresh masks": [],
    }
    with ThreadPoolExecutor(available_cores()) as pool:
        runs = {
            (name, seed): pool.submit(held_out_loss, work, name, seed, students[name])
            for seed, name in product(options.seeds, students)
        }
    print("\n| Student |", *(f"Seed {seed} |" for seed in options.seeds), "Mean |")
    print("|---" * (len(options.seeds) + 2) + "|")
    for name in students:
        losses = [runs[name, seed].result() for seed in options.seeds]
        print(f"| {name} |", *(f"{loss:.3f} |" for loss in (*losses, statistics.mean(losses))))


if __name__ == "__main__":
    main()

"""What it costs to read shards from an S3 server on loopback, beside the same files on a disk."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from jobs import sample_shards

from codistill.cli.train import parse_train_config
from codistill.data.loader import Request
from codistill.data.shards import streaming
from codistill.data.shards.hdf5 import Limits, append_rows
from codistill.data.shards.reader import Reader, find_shards
from codistill.data.shards.tokens import Header, write_shard
from codistill.data.tokenizer.finding import open_vocabulary
from codistill.spec.run import build_run_spec

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from s3 import S3Server  # type: ignore[import-not-found]

SHARDS, LENGTH, BATCH = 8, 128, 32
SMALL_CACHE_GB = 0.01


def corpora(work: Path) -> dict[str, Path]:
    """Rows of real text, drawn again and again until the shards are large."""
    sample, random = sample_shards(work, LENGTH), np.random.default_rng(0)
    vocabulary = open_vocabulary(sample)
    rows = Reader(find_shards(str(sample)).training, Limits(2048, LENGTH, 2)).block(0, 0)
    header = Header(
        tokenizer=vocabulary.fingerprint,
        dtype="<u2",
        cls_id=vocabulary.special_ids["cls"],
        sep_id=vocabulary.special_ids["sep"],
        max_seq_length=LENGTH,
        masked_lm_prob=0.15,
        whole_word_masking=False,
    )
    pairs, tokens = work / "pairs", work / "tokens"
    for folder in (pairs, tokens):
        folder.mkdir()
        vocabulary.write(folder)
    drawn = rows.take(random.integers(rows.size, size=1 << 15))
    append_rows(work / "shard.hdf5", drawn, slots=20)
    text = drawn.original_ids[np.arange(LENGTH) < drawn.lengths[:, None]]
    for number in range(SHARDS):
        shutil.copy(work / "shard.hdf5", pairs / f"training_{number}.hdf5")
        write_shard(tokens / f"training_{number}.tok", header, [text])
    return {"sentence pairs": pairs, "tokens": tokens}


def measure(source: str, batches: int) -> list[float]:
    """Requests and MB at start-up, and then requests, MB and CPU milliseconds for each batch."""
    flags = f"--input_file={source}", "--config_file=tiny", f"--output_dir={os.devnull}.run"
    config = parse_train_config(flags, report=lambda _: None)
    with patch.object(streaming, "_request", wraps=streaming._request) as spy:

        def traffic() -> np.ndarray:
            sizes = [call.args[0].stop - call.args[0].start for call in spy.call_args_list]
            spy.reset_mock()
            return np.array([len(sizes), sum(sizes) / 1e6])

        samples = build_run_spec(config, 1, torch.device("cpu")).samples()
        start, before = traffic(), time.process_time()
        for number in range(batches):
            samples.read(Request(0, number * BATCH, BATCH))
        spent = 1000 * (time.process_time() - before)
        samples.close()
        return [*start, *(traffic() / batches), spent / batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    results: dict[tuple[str, str], list[Any]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, S3Server() as server:
        os.environ.update(server.environment)
        folders = corpora(work := Path(scratch))
        urls = {kind: server.upload(folder) for kind, folder in folders.items()}
        for turn, kind in product(range(options.rounds), folders):
            size = sum(path.stat().st_size for path in folders[kind].iterdir())
            for case, source, cache, gigabytes in (
                ("a disk", folders[kind], "disk", 20),
                ("the store, first job", urls[kind], "large", 20),
                ("the store, later job", urls[kind], "large", 20),
                ("the store, with a 10 MB cache", urls[kind], "small", SMALL_CACHE_GB),
            ):
                os.environ["CODISTILL_CACHE"] = str(work / f"{cache}.{turn}.{kind}")
                os.environ["CODISTILL_SHARD_CACHE_GB"] = str(gigabytes)
                costs = measure(str(source), options.batches)
                results[f"{size / 1e6:.0f} MB of {kind}", case].append(costs)
    print("| Shards | From | Start-up: requests | MB | A batch: requests | MB | CPU ms |")
    print("|---" * 7 + "|")
    for labels, turns in results.items():
        medians = (f"{statistics.median(each):.3g}" for each in zip(*turns, strict=True))
        print("| " + " | ".join([*labels, *medians]) + " |")


if __name__ == "__main__":
    main()

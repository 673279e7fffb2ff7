"""Time and memory from a job's start to its first step, as the shards grow tenfold."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from jobs import sample_shards

KINDS = ("first start", "later starts")


def one_step(data: Path, cache: Path) -> tuple[float, float]:
    """Seconds, and the peak resident MiB."""
    with tempfile.TemporaryDirectory() as output:
        flags = f"--input_file={data}", f"--output_dir={output}", "--config_file=tiny"
        short = "--max_steps=1", "--train_batch_size=4", "--num_workers=0", "--skip_checkpoint"
        command = [sys.executable, "-m", "codistill", "train", *flags, *short]
        env, start = os.environ | {"CODISTILL_CACHE": str(cache)}, time.perf_counter()
        job = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit("the job failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[400, 4000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        sample = sample_shards(work, 128)
        for count in options.shards:
            (data := work / str(count)).mkdir()
            shutil.copy(sample / "vocab.txt", data)
            for number in range(count):
                os.link(sample / "corpus_training_0.hdf5", data / f"part_{number}.hdf5")
        costs: dict[tuple[int, str], list] = {key: [] for key in product(options.shards, KINDS)}
        for turn, (count, kind) in product(range(options.rounds), costs):
            costs[count, kind].append(one_step(work / str(count), work / f"cache.{turn}"))
    print("| Shards | Start | Seconds | Peak MiB |\n" + "|---" * 4 + "|")
    for (count, kind), turns in costs.items():
        seconds, memory = map(statistics.median, zip(*turns, strict=True))
        print(f"| {count:,} | {kind} | {seconds:.1f} | {memory:,.0f} |")


if __name__ == "__main__":
    main()

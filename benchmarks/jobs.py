"""A small real job, for the benchmarks that run the whole trainer."""

import json
import sys
from pathlib import Path

from codistill.cli import main


def sample_shards(folder: Path, length: int) -> Path:
    """Shards of Python's own English, with a vocabulary of 2,048."""
    main(["sample-text", str(folder / "text.txt")])
    sizes = ["--vocab_size=2048", f"--max_seq_length={length}", "--dupe_factor=1"]
    main(["prepare", str(folder / "text.txt"), f"--output_dir={folder / 'data'}", *sizes])
    return folder / "data"


def torchrun(ranks: int, flags: list[str], restarts: int = 0) -> list[str]:
    launcher = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launcher,
        "-m",
        "codistill",
        "train",
        *flags,
    ]


def training_rows(run: Path, team: int) -> list[dict]:
    path = run / f"metrics.{team}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    rows = (json.loads(line) for line in lines if line.endswith("\n"))
    return [row for row in rows if "loss" in row]

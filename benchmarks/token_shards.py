"""Token shards: the time, space and memory that they take to prepare, and how fast they load.

Times are processor time, summed over threads, so they hold on a machine that has other work.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from throughput import spread

from codistill.data.loader import Request
from codistill.data.prepare.split import excerpts
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.tokens import Header
from codistill.data.text.documents import find_text_files, read_documents
from codistill.data.tokenizer.finding import open_vocabulary
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.data.windows import TokenSamples
from codistill.models.batch import Batch

SHARD = "corpus_training_0.tok"
TOKENS_TO_LOAD = 4_000_000
# Rows in a rank's batch, their length, and whether whole words are masked.
LOADS = (128, 128, False), (32, 128, False), (32, 512, False), (32, 512, True)
# The system's own count of a child's peak memory starts from its parent's, so the child reports it.
MEASURED = """
import re, time
from codistill.cli import main
main()
print(time.process_time(), re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def prepare(text: Path, output: Path, tokenizer: str) -> tuple[float, int]:
    """The whole command's seconds, and its peak memory in bytes."""
    flags = [f"--output_dir={output}", f"--tokenizer={tokenizer}", "--shard_format=tokens"]
    command = [sys.executable, "-c", MEASURED, "prepare", str(text), *flags]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    seconds, peak = printed.split()[-2:]
    return float(seconds), int(peak) * 1024


def tokenise(texts: list[str], vocabulary: Vocabulary) -> float:
    """The seconds that the library takes for text that is already in memory."""
    tokenizer, start = vocabulary.text_tokenizer(), time.process_time()
    for first in range(0, len(texts), 256):
        for encoding in tokenizer.encode_batch_fast(texts[first : first + 256]):
            assert encoding.ids is not None
    return time.process_time() - start


def tokens_a_second(samples: TokenSamples, rows: int, among: int) -> float:
    """One rank's slices, as far as batches that are ready for the device."""
    tokens, first, start = 0, 0, time.process_time()
    while tokens < TOKENS_TO_LOAD:
        request = Request(0, first, rows * among, among - 1, among)
        tokens += len(Batch.pack(*samples.read(request)).input_ids)
        first += rows * among
    return tokens / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a folder")
    parser.add_argument("--tokenizer", default="FacebookAI/roberta-base")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    vocabulary, rounds = open_vocabulary(options.tokenizer), range(options.rounds)
    with tempfile.TemporaryDirectory() as name:
        files = find_text_files([options.text], exclude=(scratch := Path(name)))
        tenth = scratch / "tenth"
        tenth.mkdir()
        for file in files[::10]:
            (tenth / file.name).write_bytes(file.read_bytes())
        peaks = [
            prepare(text, scratch / f"peak-{n}", options.tokenizer)[1]
            for n, text in enumerate((tenth, options.text))
        ]
        headers = [Header.read(scratch / f"peak-{n}" / SHARD) for n in range(2)]
        for header, peak in zip(headers, peaks, strict=True):
            print(f"prepare, {header.tokens:,} tokens: a peak of {peak / 2**20:,.0f} MiB")
        shard, header = scratch / "peak-1" / SHARD, headers[1]
        print(f"{shard.stat().st_size / header.tokens:.3f} bytes a token", flush=True)

        limits = Limits(len(vocabulary), 512, None, vocabulary)
        for rows, length, whole_words in LOADS:
            samples = TokenSamples([shard], [header], limits, length, whole_words=whole_words)
            for among in (1, 8):
                speeds = [tokens_a_second(samples, rows, among) / 1e6 for _ in rounds]
                about = f"{rows} × {length}{', whole words' * whole_words}, one of {among}"
                print(f"loader, {about}: {spread(speeds, '{:.1f}M')} tokens a second", flush=True)

        documents = (each for file in files for each in read_documents(file, "auto", "text"))
        texts = [excerpt.text for excerpt in excerpts(documents)]
        ratios = [
            prepare(options.text, scratch / str(n), options.tokenizer)[0]
            / tokenise(texts, vocabulary)
            for n in rounds
        ]
        print(f"prepare: {spread(ratios, '{:.2f}×')} the time of tokenising alone")


if __name__ == "__main__":
    main()

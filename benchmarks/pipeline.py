"""How fast text becomes shards and shards become batches, and how long a run waits for them."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from jobs import torchrun, training_rows
from throughput import spread

from codistill.data.loader import Request, Samples, prefetch
from codistill.data.masking import Masker
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, find_shards
from codistill.data.text.documents import find_text_files, read_documents, sentences_of
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.models.batch import Batch

BATCH_SIZE, BATCHES = 128, 1000


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def shards_of(text: Path, output: Path, *flags: str) -> None:
    """As a command. Called from here, its workers would each import this file, and so torch."""
    words = [str(text), f"--output_dir={output}", "--max_seq_length=128", *flags]
    command = [sys.executable, "-m", "codistill", "prepare", *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def tokenise(sentences: list[str], vocabulary: Vocabulary) -> None:
    tokenizer = vocabulary.text_tokenizer()
    for first in range(0, len(sentences), 2000):
        for encoding in tokenizer.encode_batch_fast(sentences[first : first + 2000]):
            assert encoding.ids is not None


def load(folder: Path, masker: Masker | None, among: int) -> None:
    """From one worker process, as far as batches that are ready for the device."""
    shards, limits = find_shards(str(folder)).training, Limits(1 << 16, 128, 2)
    summaries = [Reader(shards, limits).summary(n) for n in range(len(shards))]
    size = BATCH_SIZE * among
    requests = (Request(0, n * size, size, 0, among) for n in range(BATCHES))
    for batch in prefetch(Samples(shards, summaries, limits, masker), requests, workers=1):
        Batch.pack(*batch)


def share_waiting(shards: Path, run: Path) -> float:
    """Of a real run of the smallest benchmarked model, with the loader's start."""
    flags = [f"--input_file={shards}", f"--output_dir={run}", "--config_file=mini"]
    flags += ["--train_batch_size=32", "--max_steps=100", "--num_eval_examples=32"]
    subprocess.run(torchrun(1, flags), check=True, stdout=subprocess.DEVNULL)
    last = training_rows(run, team=0)[-1]
    return last["data_seconds"] / last["elapsed_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shards_of(options.text, shards := Path(scratch, "shards"), "--vocab_size=30522")
        vocabulary, rounds = Vocabulary.read(shards / "vocab.txt"), range(options.rounds)
        files = find_text_files([options.text], exclude=shards)
        documents = (each for file in files for each in read_documents(file, "auto", "text"))
        sentences = [s for text, how, _ in documents for s in sentences_of("\n".join(text), how)]
        for copies in (1, 5):
            flags = f"--vocab_file={shards / 'vocab.txt'}", f"--dupe_factor={copies}"
            ratios = [
                timed(partial(shards_of, options.text, Path(scratch, f"{copies}-{n}"), *flags))
                / timed(partial(tokenise, sentences, vocabulary))
                for n in rounds
            ]
            print(f"prepare, --dupe_factor {copies}: {spread(ratios, '{:.2f}×')} tokenising alone")
        for masker in (None, Masker.from_vocabulary(vocabulary, whole_words=False)):
            for among in (1, 8):
                took = statistics.median(
                    timed(partial(load, shards, masker, among)) for _ in rounds
                )
                about = f"{'fresh' if masker else 'stored'} masks, balanced among {among}"
                print(f"loader, {about}: {BATCH_SIZE * BATCHES / took:,.0f} sequences a second")
        print(f"waiting for data: {share_waiting(shards, Path(scratch, 'run')):.2%} of a run")


if __name__ == "__main__":
    main()

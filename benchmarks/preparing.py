"""Time `prepare` against the tokenizers library alone and datatrove, on one core and in CPU time.

    python benchmarks/preparing.py race TEXT WORK --megabytes 30
    python benchmarks/preparing.py grow TEXT WORK --megabytes 500 5000
    python benchmarks/preparing.py leak TEXT WORK --megabytes 10

The corpus is JSON Lines. `race` takes TEXT's own text, once. `grow` needs more than there is, so
it makes documents of stretches of eight words from all over TEXT. WORK is removed at the end.
`leak` plants a near copy of every document, and counts the pairs that lie on both sides.
`race` needs `pip install datatrove orjson`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from codistill.data.shards.tokens import Header
from codistill.data.text.documents import find_text_files, read_documents
from codistill.data.tokenizer.finding import open_vocabulary

DOCUMENT_CHARACTERS = 3000

# It reads the records and encodes them, and keeps and writes nothing.
LIBRARY = """
import itertools, json, sys, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[2])
texts = (json.loads(line)["text"] for line in open(sys.argv[1] + "/text.jsonl"))
while batch := list(itertools.islice(texts, 1000)):
    tokenizer.encode_batch_fast(batch)
"""
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
text, tokenizer, output = sys.argv[1:]
stage = DocumentTokenizer(output + "/tokens", tokenizer, shuffle_documents=False)
LocalPipelineExecutor([JsonlReader(text), stage], logging_dir=output + "/logs").run()
"""


def own_documents(text: Path) -> Iterator[str]:
    page = ""
    for file in find_text_files([text], exclude=text / ".none"):
        for document in read_documents(file, "auto", "text"):
            for paragraph in document.paragraphs:
                if len(page := f"{page}{paragraph}\n") > DOCUMENT_CHARACTERS:
                    yield page
                    page = ""


def endless_documents(text: Path) -> Iterator[str]:
    rng, stretches = random.Random(0), []
    for words in map(str.split, own_documents(text)):
        stretches += [" ".join(words[at : at + 8]) for at in range(0, len(words), 8)]
    while True:
        yield " ".join(rng.choices(stretches, k=DOCUMENT_CHARACTERS // 44))


def with_near_copies(documents: Iterator[str]) -> Iterator[str]:
    """Between 1% and 10% of a copy's words are changed. Both start with the pair's number."""
    rng = random.Random(0)
    for number, document in enumerate(documents):
        words = document.split(" ")
        for at in rng.sample(range(len(words)), int(len(words) * rng.uniform(0.01, 0.1))):
            words[at] = rng.choice(words)
        yield from (f"{number:06} {text}" for text in (document, " ".join(words)))


def pairs_in(shards: Iterator[Path], tokenizer: str) -> set[str]:
    vocabulary, found = open_vocabulary(tokenizer), set()
    for path in shards:
        header = Header.read(path)
        tokens = np.fromfile(path, header.dtype)[-header.tokens :]
        for at in np.flatnonzero(tokens == header.cls_id):
            found.add(vocabulary.decode(tokens[at + 1 : at + 8].tolist())[:6])
    return set(filter(str.isdigit, found))


def write_corpus(documents: Iterator[str], folder: Path, megabytes: float) -> float:
    """Return the megabytes of text."""
    folder.mkdir(exist_ok=True)
    size = 0
    with (folder / "text.jsonl").open("w") as file:
        while size < megabytes * 1e6 and (document := next(documents, "")):
            size += len(document.encode())
            print(json.dumps({"text": document}, ensure_ascii=False), file=file)
    return size / 1e6


def measure(name: str, megabytes: float, output: Path, *arguments: object) -> None:
    """From the interpreter's start to its end. The peak is that of the largest process."""
    one_thread = {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", TIMED, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | one_thread, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    seconds, kilobytes = map(float, done.stdout.split()[-2:])
    speed, peak = megabytes / seconds, kilobytes / 1024
    print(
        f"{name:24}{megabytes:6.0f} MB{seconds:7.1f} s{speed:6.2f} MB/s{peak:5.0f} MiB", flush=True
    )
    shutil.rmtree(output, ignore_errors=True)


# A child of this script would inherit the script's own peak.
TIMED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["race", "grow", "leak"])
    parser.add_argument("text", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[30])
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--dedup", nargs="+", default=["none"])
    options = parser.parse_args()
    options.work.mkdir()
    text, output, definition = (options.work / name for name in ("text", "out", "tokenizer.json"))
    definition.write_text(open_vocabulary(options.tokenizer).definition)
    ours = ["-m", "codistill", "prepare", text, f"--output_dir={output}", "--num_workers=1"]
    ours += [f"--tokenizer={options.tokenizer}", "--shard_format=tokens"]
    races = options.trial == "race"
    for wanted in options.megabytes:
        if options.trial == "leak":
            write_corpus(with_near_copies(own_documents(options.text)), text, wanted)
            subprocess.run([sys.executable, *ours, "--test_fraction=0.2"], check=True)
            training, test = (
                pairs_in(output.glob(f"*{split}*.tok"), options.tokenizer)
                for split in ("training", "test")
            )
            print(f"{len(test & training)} of {len(test)} held-out pairs are trained on too")
            shutil.rmtree(output)
            continue
        documents = (own_documents if races else endless_documents)(options.text)
        size = write_corpus(documents, text, wanted)
        for _ in range(options.repeats):
            for dedup in options.dedup:
                measure(f"prepare --dedup {dedup}", size, output, *ours, f"--dedup={dedup}")
            if races:
                measure("tokenizers", size, output, "-c", LIBRARY, text, definition)
                measure("datatrove", size, output, "-c", DATATROVE, text, definition, output)
    shutil.rmtree(options.work)


if __name__ == "__main__":
    main()

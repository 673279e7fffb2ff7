"""Cut the novels into token shards: plentiful and scarce training text, validation and test."""

import argparse
import gzip
import random
from pathlib import Path

from codistill import cli

LINES_IN_A_PASSAGE = 12
CHARACTERS = {"validation": 600_000, "test": 600_000, "scarce": 1_350_000}
COMMON = "--max_seq_length=64 --test_fraction=0 --shard_format=tokens --num_workers=1"


def splits(novels: list[Path]) -> dict[str, list[str]]:
    """Each split has passages from all the novels. The scarce text is part of the plentiful."""
    passages = []
    for path in novels:
        lines = [line for line in gzip.decompress(path.read_bytes()).decode().splitlines() if line]
        starts = range(0, len(lines), LINES_IN_A_PASSAGE)
        passages += ["\n".join(lines[n : n + LINES_IN_A_PASSAGE]) for n in starts]
    random.Random(0).shuffle(passages)
    found: dict[str, list[str]] = {name: [] for name in CHARACTERS}
    for name, characters in CHARACTERS.items():
        while sum(map(len, found[name])) < characters:
            found[name].append(passages.pop())
    return {"plentiful": passages + found["scarce"]} | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("novels", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--vocab_size", type=int, default=8192)
    options = parser.parse_args()
    output = options.output
    output.mkdir(parents=True)
    tokenizer = ["--tokenizer_type=bpe", f"--vocab_size={options.vocab_size}"]
    for name, passages in splits(sorted(options.novels.glob("*.txt.gz"))).items():
        (text := output / f"{name}.txt").write_text("\n\n".join(passages), "utf-8")
        flags = f"--output_dir={output / name}", "--text_layout=paragraphs", *tokenizer
        cli.main(["prepare", str(text), *flags, *COMMON.split()])
        tokenizer = [f"--tokenizer={output / 'plentiful'}"]


if __name__ == "__main__":
    main()

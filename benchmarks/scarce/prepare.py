"""Cut a corpus into plentiful and scarce training shards, and a validation and a test split."""

import argparse
import random
from itertools import islice
from pathlib import Path

from codistill import cli
from codistill.data.text.documents import find_text_files, read_documents, sentences_of

SENTENCES_IN_A_PASSAGE, HELD_OUT_PASSAGES, SCARCE_PASSAGES = 20, 100, 20
COMMON = "--max_seq_length=32 --masked_lm_prob=0.2 --test_fraction=0 --text_layout=sentences"


def splits(files: list[Path]) -> dict[str, list[list[str]]]:
    passages = []
    for path in files:
        documents = read_documents(path, "auto", "text")
        sentences = (s for text, how, _ in documents for s in sentences_of("\n".join(text), how))
        while passage := list(islice(sentences, SENTENCES_IN_A_PASSAGE)):
            passages.append(passage)
    random.Random(0).shuffle(passages)
    held_out, training = passages[: 2 * HELD_OUT_PASSAGES], passages[2 * HELD_OUT_PASSAGES :]
    seen = {sentence for passage in training for sentence in passage}
    held_out = [[sentence for sentence in passage if sentence not in seen] for passage in held_out]
    return {
        "plentiful": training,
        "scarce": training[:SCARCE_PASSAGES],
        "validation": held_out[::2],
        "test": held_out[1::2],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    output, vocabulary = options.output, "--vocab_size=1024"
    output.mkdir(parents=True)
    for name, passages in splits(find_text_files([options.corpus], exclude=output)).items():
        (text := output / f"{name}.txt").write_text("\n\n".join(map("\n".join, passages)), "utf-8")
        copies = {"plentiful": 2, "scarce": 24}.get(name, 1)
        flags = f"--output_dir={output / name}", f"--dupe_factor={copies}", vocabulary
        cli.main(["prepare", str(text), *flags, *COMMON.split()])
        vocabulary = f"--vocab_file={output / 'plentiful' / 'vocab.txt'}"


if __name__ == "__main__":
    main()

"""Write the prose in Python's help topics and docstrings to a file, a sentence a line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.errors import InputError
from codistill.options.fields import option
from codistill.options.flags import parse
from codistill.storage.local import write_text


@dataclass(frozen=True)
class Config:
    output: Path = option("the file to create", positional=True)


def run(argv: Sequence[str]) -> None:
    output = parse(Config, argv, "sample-text", __doc__).output
    from codistill.data.text.sample import sample_documents

    if output.exists():
        raise InputError(f"{output} already exists; choose another name")
    text = "\n\n".join("\n".join(document) for document in sample_documents())
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, text + "\n")
    print(f"{output}: {len(text.split()):,} words")

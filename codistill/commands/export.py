"""Write one team's model and its tokenizer as a folder that transformers loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codistill.commands.model_choice import ModelChoice
from codistill.flags import option, parse
from codistill.training.export import export


@dataclass(frozen=True, kw_only=True)
class ExportOptions(ModelChoice):
    output_dir: Path = option("a new or empty folder")


def run(argv: Sequence[str]) -> None:
    options = parse(ExportOptions, argv, "codistill export", __doc__)
    saved = options.open()
    export(saved, options.output_dir)
    print(f"exported {saved.origin} to {options.output_dir}")

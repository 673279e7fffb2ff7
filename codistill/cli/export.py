"""Write one team's model and its tokenizer as a folder that transformers loads."""

from collections.abc import Sequence
from dataclasses import dataclass

from codistill.cli.model_choice import ModelChoice
from codistill.options.fields import option
from codistill.options.flags import parse
from codistill.storage.urls import Location


@dataclass(frozen=True, kw_only=True)
class Config(ModelChoice):
    output_dir: Location = option("a new or empty folder")


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "export", __doc__)
    from codistill.checkpoint.export import export

    saved = config.open()
    export(saved, config.output_dir)
    print(f"exported {saved.origin} to {config.output_dir}")

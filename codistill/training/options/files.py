"""The options that name what a job reads and writes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from codistill.data.shards import shards_vocabulary
from codistill.data.vocabulary import Vocabulary
from codistill.flags import option

# An option that a resumed run may change without asking: it does not alter what is learnt, or
# it only names a file, whose contents are compared instead.
free = partial(option, free=True)


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    input_file: str = free("the shards: a folder, a glob or a zip", section="files")
    output_dir: Path = free("for metrics and snapshots; every node must see the same folder")
    config_file: Path | None = free(
        "the model's JSON, or a preset's name; or one for each team, with commas between", None
    )
    recipe: Path | None = free("a TOML file of flags, or a preset's name", None)
    vocab_file: Path | None = free("the shards' vocab.txt (default: the one beside them)", None)
    init_checkpoint: str | None = option(
        "start from these weights: a run, a Hugging Face folder or name, or an older checkpoint",
        None,
    )

    def read_vocabulary(self) -> Vocabulary | None:
        if self.vocab_file:
            return Vocabulary.read(self.vocab_file)
        return shards_vocabulary(self.input_file)

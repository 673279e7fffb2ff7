"""The arguments with which several commands name a trained model."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from codistill.data.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.flags import option
from codistill.training.saved import Given, SavedModel, open_model


@dataclass(frozen=True, kw_only=True)
class ModelChoice:
    model: str = option(
        "a run, a snapshot, a Hugging Face folder or name, or an older checkpoint", positional=True
    )
    team: int = option("which team of a run", 0, least=0)
    step: int | None = option("which snapshot of a run (default: the newest)", None, least=0)
    config_file: Path | None = option("the model's JSON, for an older checkpoint", None)
    vocab_file: Path | None = option("the vocab.txt, if the model has none", None)

    def open(self, of_shards: Vocabulary | None = None) -> SavedModel:
        """The shards' vocabulary tells how much of an older checkpoint's is padding."""
        vocabulary = Vocabulary.read(self.vocab_file) if self.vocab_file else None
        given = Given(self.config_file, vocabulary or of_shards)
        saved = open_model(self.model, self.team, self.step, given=given)
        if vocabulary and len(vocabulary) > saved.config.vocab_size:
            raise InputError(
                f"--vocab_file has {len(vocabulary)} tokens, "
                f"but the model has {saved.config.vocab_size}"
            )
        return dataclasses.replace(saved, vocabulary=vocabulary or saved.vocabulary)

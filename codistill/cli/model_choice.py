"""The arguments with which several commands name a trained model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from codistill.errors import logger
from codistill.options.fields import option

if TYPE_CHECKING:
    from codistill.checkpoint.loading import SavedModel


@dataclass(frozen=True, kw_only=True)
class ModelChoice:
    model: str = option(
        "a run, a snapshot, a Hugging Face folder or name, or an older checkpoint", positional=True
    )
    team: int | None = option("which team of a run (default: the best)", None, least=0)
    step: int | None = option("which snapshot of a run (default: the best)", None, least=0)
    config_file: Path | None = option("the model's JSON, for an older checkpoint", None)
    vocab_file: Path | None = option("a vocab.txt or tokenizer.json, if the model has none", None)

    def open(
        self, shards: str | None = None, prefer: "Callable[[SavedModel], bool] | None" = None
    ) -> "SavedModel":
        """The vocabulary of any `shards` tells how much of an older checkpoint's is padding."""
        from codistill.compat.loading import LegacyHints, refuse_config_file
        from codistill.data.shards.reader import shards_vocabulary
        from codistill.data.tokenizer.finding import open_vocabulary
        from codistill.data.tokenizer.vocabulary import check_given_vocabulary
        from codistill.models.config import check_tokenizer

        vocabulary = open_vocabulary(self.vocab_file) if self.vocab_file else None
        known = vocabulary or (shards_vocabulary(shards) if shards else None)
        hints = LegacyHints(self.config_file, known)
        saved = hints.open(self.model, self.team, self.step, prefer=prefer)
        if saved.pick:
            logger.warning(f"using {saved}")
        if self.config_file:
            refuse_config_file("--config_file", saved)
        if vocabulary:
            check_given_vocabulary("--vocab_file", vocabulary, saved.vocabulary, saved.origin)
            saved = dataclasses.replace(saved, vocabulary=saved.vocabulary or vocabulary)
        if saved.vocabulary:
            for note in check_tokenizer(saved.vocabulary, saved.config, saved.origin):
                logger.warning(note)
        return saved

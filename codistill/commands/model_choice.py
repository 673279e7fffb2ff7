"""The arguments with which several commands name a trained model."""

from dataclasses import dataclass

from codistill.flags import option
from codistill.training.saved import SavedModel, open_model


@dataclass(frozen=True, kw_only=True)
class ModelChoice:
    model: str = option("a run, a snapshot, or a Hugging Face folder or name", positional=True)
    team: int = option("which team of a run", 0, least=0)
    step: int | None = option("which snapshot of a run (default: the newest)", None, least=0)

    def open(self) -> SavedModel:
        return open_model(self.model, self.team, self.step)

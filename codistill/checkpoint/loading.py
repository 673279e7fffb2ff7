"""Opening a trained model, wherever it is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from codistill.checkpoint.huggingface import match_weights, read_folder
from codistill.checkpoint.search import candidates, newest_whole
from codistill.checkpoint.snapshot import Snapshot
from codistill.checkpoint.source import SourceFiles
from codistill.data.tokenizer import find_vocabulary
from codistill.data.vocabulary import Vocabulary
from codistill.models.base import Bert
from codistill.models.build import build_empty_model
from codistill.models.config import BertConfig
from codistill.utils.errors import InputError, abridged, logger
from codistill.utils.hub import locate


@dataclass(frozen=True)
class SavedModel:
    origin: str
    config: BertConfig
    weights: dict[str, Tensor]
    vocabulary: Vocabulary | None
    source_files: SourceFiles = field(default_factory=SourceFiles)

    def fitted(self, config: BertConfig, report: Callable[[str], None]) -> dict[str, Tensor]:
        """The weights that `config`'s model takes. What is absent or left over is reported."""
        weights, missing, unexpected = match_weights(self.weights, config, self.origin)
        if missing:
            report(f"{self.origin} lacks {abridged(missing, 8)}")
        if unexpected:
            report(f"{self.origin} holds weights that are not used: {abridged(unexpected, 8)}")
        return weights

    def model(self, needs_head: bool = True) -> Bert:
        """The model for inference, without any head that was not saved.

        Unless it `needs_head`, it may be a bare encoder, whose `heads` are empty.
        """
        reports: list[str] = []
        weights = self.fitted(self.config, reports.append)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # An unsaved part is the same every time.
            model = build_empty_model(self.config)
        # Copied, because a mapped file that someone rewrites would change or kill the job.
        missing = model.load_state_dict(weights, strict=False).missing_keys
        lacking = {model.head_of(name) for name in missing}
        if "mlm" in lacking and needs_head:
            raise InputError(
                f"{self.origin} has no masked-LM head, so it predicts nothing; {reports[0]}"
            )
        for head in [head for head in model.heads if lacking & {head, "mlm"}]:
            model.remove_head(head)
        for report in reports if model.heads else ():
            logger.warning(report)
        return model.eval()


def open_model(
    source: str, team: int = 0, step: int | None = None, any_team: bool = False
) -> SavedModel:
    """Open a run, a snapshot, or a Hugging Face folder or name.

    With `any_team`, a `team` past the run's last wraps round to its first.
    """
    path = locate(source)
    folders = candidates(path, step)
    if not folders and (path / "config.json").exists():
        return SavedModel(
            source, *read_folder(path), find_vocabulary(path), SourceFiles.of_model(path)
        )

    def saved_team(snapshot: Snapshot) -> int:
        if team == snapshot.settings.get("team_index"):
            return 0
        if team >= snapshot.num_teams and not any_team:
            raise InputError(f"--team {team}: {source} has teams 0 to {snapshot.num_teams - 1}")
        return team % snapshot.num_teams

    snapshot = newest_whole(
        folders, lambda s: s.needed_files([saved_team(s)], ["model"]), logger.warning
    )
    if snapshot is None:
        raise InputError(
            f"{source} holds no model: expected a run's --output_dir with a whole snapshot, "
            "a Hugging Face folder with a config.json, or an older trainer's checkpoint"
        )
    return SavedModel(
        str(snapshot.folder),
        snapshot.config(saved_team(snapshot)),
        snapshot.read(saved_team(snapshot), "model"),
        find_vocabulary(snapshot.folder),
        SourceFiles.read(snapshot.folder),
    )

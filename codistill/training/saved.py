"""Opening a trained model, wherever it is kept."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from codistill.bert.base import Bert
from codistill.bert.config import BertConfig, read_config
from codistill.bert.model import skeleton
from codistill.bert.older.checkpoint import Checkpoint, checkpoint_files
from codistill.bert.older.names import MOST_PADDING, from_older, vocabulary_rows
from codistill.bert.older.tensorflow import find_prefix, read_tensorflow
from codistill.bert.pretrained import download, match_weights, read_folder
from codistill.data.vocabulary import Vocabulary, find_vocabulary
from codistill.errors import InputError, abridged, notice
from codistill.recipes import find_preset
from codistill.training.snapshots.format import Snapshot
from codistill.training.snapshots.search import candidates, newest_whole


@dataclass(frozen=True)
class SavedModel:
    origin: str
    config: BertConfig
    weights: dict[str, Tensor]
    vocabulary: Vocabulary | None

    def fitted(self, config: BertConfig, report: Callable[[str], None]) -> dict[str, Tensor]:
        """The weights that `config`'s model takes. What is absent or left over is reported."""
        weights, missing, unexpected = match_weights(self.weights, config, self.origin)
        if missing:
            report(f"{self.origin} lacks {abridged(missing, 8)}")
        if unexpected:
            report(f"{self.origin} holds weights that are not used: {abridged(unexpected, 8)}")
        return weights

    def model(self) -> Bert:
        """The model for inference, without any head that was not saved."""
        # Copied, because a mapped file that someone rewrites would change or kill the job.
        fitted = self.fitted(self.config, notice)
        weights = {name: t.to(torch.float32, copy=True) for name, t in fitted.items()}
        model = skeleton(self.config)
        missing = model.load_state_dict(weights, strict=False, assign=True).missing_keys
        if any(name.startswith("mlm.") for name in missing):
            raise InputError(f"{self.origin} has no masked-LM head, so it predicts nothing")
        if missing:
            model.heads = ("mlm",)
            del model.pooler, model.nsp
        return model.eval()


@dataclass(frozen=True)
class Given:
    """What the user supplies for an older trainer's checkpoint, which holds only weights."""

    config_file: Path | None = None
    vocabulary: Vocabulary | None = None
    flag: str = "--config_file"
    untied: bool = False

    def config(self, origin: Path, weights: Mapping[str, Tensor]) -> BertConfig:
        if self.config_file is None:
            raise InputError(f"{origin} holds no config; give its JSON as {self.flag}")
        size = vocabulary_rows(weights)
        if size and self.vocabulary and 0 <= size - len(self.vocabulary) <= MOST_PADDING:
            size = len(self.vocabulary)
        config = read_config(find_preset(self.config_file, ".json", self.flag), size)
        return dataclasses.replace(config, tie_word_embeddings=False) if self.untied else config

    def model(self, path: Path) -> SavedModel:
        prefix = find_prefix(path)
        weights = read_tensorflow(prefix) if prefix else Checkpoint(path).weights()
        config = self.config(path, weights)
        ours = from_older(weights, config)
        words, decoder = ours.get("words.weight"), ours.get("mlm.decoder.weight")
        if words is not None and decoder is not None and not torch.equal(words, decoder):
            config = dataclasses.replace(config, tie_word_embeddings=False)
        return SavedModel(str(path), config, ours, find_vocabulary((prefix or path).parent))


def open_model(
    source: str,
    team: int = 0,
    step: int | None = None,
    any_team: bool = False,
    given: Given | None = None,
) -> SavedModel:
    """Open a run, a snapshot, a Hugging Face folder or name, or an older trainer's checkpoint.

    With `any_team`, a `team` past the run's last wraps round to its first.
    """
    path, given = Path(source).expanduser(), given or Given()
    if path.is_file() or (not path.exists() and find_prefix(path)):
        return given.model(path)
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) or Path(path.parts[0]).exists():
            raise InputError(f"{source} does not exist")
        path = download(source)
    older = checkpoint_files(path)
    is_older = step in dict(older) if step is not None else bool(older or find_prefix(path))
    folders = candidates(path, None if is_older and step is not None else step)
    if not folders and (path / "config.json").exists():
        return SavedModel(source, *read_folder(path), find_vocabulary(path))
    if is_older and (not folders or step is not None):
        return given.model(_older_file(older, team, step, any_team) if older else path)

    def saved_team(snapshot: Snapshot) -> int:
        if team == snapshot.settings.get("team_index"):
            return 0
        if team >= snapshot.num_teams and not any_team:
            raise InputError(f"--team {team}: {source} has teams 0 to {snapshot.num_teams - 1}")
        return team % snapshot.num_teams

    snapshot = newest_whole(folders, lambda s: s.needed_files([saved_team(s)], ["model"]), notice)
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
    )


def _older_file(
    older: list[tuple[int, dict[int, Path]]], team: int, step: int | None, any_team: bool
) -> Path:
    teams = 1 + max(max(files) for _, files in older)
    wanted = team % teams if any_team else team
    for count, files in older:
        if wanted in files and step in (None, count):
            return files[wanted]
    raise InputError(f"--team {team}: {next(iter(older[0][1].values())).parent} has no such file")


def check_same_vocabulary(
    of_shards: Vocabulary | None, shards: str, of_model: Vocabulary | None, model: str
) -> None:
    if of_shards and of_model and of_shards.tokens != of_model.tokens:
        raise InputError(
            f"the data in {shards} has another vocabulary than {model}; "
            "prepare it with that model's vocab.txt as --vocab_file"
        )

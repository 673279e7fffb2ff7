"""Opening a model that may be an older trainer's checkpoint, which holds only weights."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from codistill.checkpoint.loading import SavedModel, open_model, refuse_team_and_step
from codistill.checkpoint.search import candidates
from codistill.compat.checkpoint import Checkpoint, checkpoint_files
from codistill.compat.names import from_legacy, vocabulary_rows
from codistill.compat.tensorflow import find_prefix, read_tensorflow
from codistill.data.tokenizer.finding import find_vocabulary
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.models.config import MOST_PADDING, BertConfig, read_config
from codistill.options.presets import find_preset
from codistill.storage.copies import named_as
from codistill.storage.hub import locate
from codistill.storage.urls import URL, location


@dataclass(frozen=True)
class LegacyHints:
    """What the user supplies in place of what such a checkpoint lacks."""

    config_file: Path | None = None
    vocabulary: Vocabulary | None = None
    flag: str = "--config_file"
    untied: bool = False

    def open(
        self,
        source: str,
        team: int | None = None,
        step: int | None = None,
        any_team: bool = False,
        prefer: Callable[[SavedModel], bool] | None = None,
    ) -> SavedModel:
        """As `open_model`, which takes over unless `source` is an older trainer's."""
        path = location(source)
        if isinstance(path, URL):
            with named_as(path, copy := locate(source)):
                saved = self.open(str(copy), team, step, any_team, prefer)
            origin = saved.origin.replace(str(copy), str(path)) if copy.is_dir() else saved.origin
            return dataclasses.replace(saved, origin=origin)
        if path.is_file() or (not path.exists() and find_prefix(path)):
            return self._only(path, None if any_team else team, step)
        files, ours = checkpoint_files(path), candidates(path)
        wanted = (
            step in dict(files) if step is not None else not ours and (files or find_prefix(path))
        )
        if wanted and (ours or not (path / "config.json").exists()):
            if not files:
                return self._only(path, None if any_team else team, step)
            return self._read(_team_file(files, team or 0, step, any_team))
        return open_model(source, team, step, any_team, prefer)

    def config(self, origin: Path, weights: Mapping[str, Tensor]) -> BertConfig:
        if self.config_file is None:
            raise InputError(f"{origin} holds no config; give its JSON as {self.flag}")
        size = vocabulary_rows(weights)
        if size and self.vocabulary and 0 <= size - len(self.vocabulary) <= MOST_PADDING:
            size = len(self.vocabulary)
        config = read_config(find_preset(self.config_file, ".json", self.flag), size)
        return dataclasses.replace(config, tie_word_embeddings=False) if self.untied else config

    def _only(self, path: Path, team: int | None, step: int | None) -> SavedModel:
        refuse_team_and_step(str(path), "a single checkpoint", team, step)
        return self._read(path)

    def _read(self, path: Path) -> SavedModel:
        prefix = find_prefix(path)
        weights = read_tensorflow(prefix) if prefix else Checkpoint(path).weights()
        config = self.config(path, weights)
        ours = from_legacy(weights, config)
        words, decoder = ours.get("words.weight"), ours.get("mlm.decoder.weight")
        if words is not None and decoder is not None and not torch.equal(words, decoder):
            config = dataclasses.replace(config, tie_word_embeddings=False)
        return SavedModel(str(path), config, ours, find_vocabulary((prefix or path).parent))


def refuse_config_file(flag: str, saved: SavedModel) -> None:
    if saved.pick or saved.source_files:
        raise InputError(
            f"{flag} is for an older trainer's checkpoint, but {saved.origin} has its own config"
        )


def _team_file(
    found: list[tuple[int, dict[int, Path]]], team: int, step: int | None, any_team: bool
) -> Path:
    teams = 1 + max(max(files) for _, files in found)
    wanted = team % teams if any_team else team
    for count, files in found:
        if wanted in files and step in (None, count):
            return files[wanted]
    raise InputError(f"--team {team}: {next(iter(found[0][1].values())).parent} has no such file")

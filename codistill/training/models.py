"""Each team's model: its config, its vocabulary and its starting weights."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from codistill.bert.base import Bert
from codistill.bert.config import BertConfig, read_config
from codistill.bert.model import build_model, skeleton
from codistill.bert.older.checkpoint import Checkpoint
from codistill.bert.older.names import MOST_PADDING
from codistill.bert.older.tensorflow import find_prefix
from codistill.bert.pretrained import match_weights
from codistill.data.hdf5 import Limits
from codistill.data.shards import shards_vocabulary
from codistill.data.vocabulary import Vocabulary, find_vocabulary
from codistill.errors import InputError
from codistill.recipes import find_preset, listed_paths
from codistill.seeds import derive_seed
from codistill.training.options import TrainOptions
from codistill.training.saved import Given, SavedModel, check_same_vocabulary, open_model
from codistill.training.snapshots.format import config_setting
from codistill.training.snapshots.older import optimizer_state
from codistill.training.snapshots.resume import Start
from codistill.training.teacher.choice import Teacher, open_teacher


@dataclass(frozen=True)
class Models:
    configs: list[BertConfig]
    """For every team, in this job or not."""
    vocabulary: Vocabulary | None

    @classmethod
    def choose(
        cls, options: TrainOptions, start: Start, teacher: Teacher | None, notes: list[str]
    ) -> Self:
        teams = range(options.team_count)
        initial = [_initial(options, team) for team in teams if start.snapshot is None]
        vocabulary = _vocabulary(options, next(iter(initial), None), start, notes)
        size = len(vocabulary) if vocabulary else None
        if teacher:
            teacher.check_vocabulary(vocabulary, options.input_file)
            vocabulary, size = vocabulary or teacher.vocabulary, teacher.config.vocab_size
        if start.snapshot:
            saved: list[BertConfig | None] = [start.config_of(team, options) for team in teams]
        else:
            saved = [each.config if each else None for each in initial]
        configs = _configs(options, size, saved)
        _check_teams_fit(options, configs)
        if teacher and configs[0].vocab_size != size:
            raise InputError(
                f"the student's vocab_size is {configs[0].vocab_size} but the teacher's is {size}; "
                "leave vocab_size out of --config_file"
            )
        for team in options.job_teams if start.snapshot is None else ():
            if weights := initial[team]:
                weights.fitted(configs[team], lambda note: notes.extend({note} - set(notes)))
        if vocabulary and len(vocabulary) < configs[0].vocab_size - MOST_PADDING:
            notes.append(
                f"the model's vocab_size is {configs[0].vocab_size} but the vocabulary has only "
                f"{len(vocabulary)} tokens; leave vocab_size out of the config to match it"
            )
        return cls(configs, vocabulary)

    @property
    def vocab_size(self) -> int:
        return self.configs[0].vocab_size

    @property
    def differ(self) -> bool:
        return len(set(self.configs)) > 1

    def settings(self, options: TrainOptions) -> dict:
        """The job's first model, and every team's if they differ."""
        every = [config_setting(config) for config in self.configs]
        return {"model": every[options.job_teams[0]], "models": every if self.differ else None}

    def check_shapes(self, options: TrainOptions, start: Start) -> None:
        """A change of model may be allowed, but only one that leaves the parameters as they are."""
        for team, source in zip(options.job_teams, start.sources, strict=False):
            if start.snapshot and start.snapshot.config(source) != self.configs[team]:
                weights, origin = start.snapshot.read(source, "model"), str(start.snapshot.folder)
                if match_weights(weights, self.configs[team], origin)[0].keys() != weights.keys():
                    raise InputError(
                        f"{origin} has other parameters than this model; use a new --output_dir, "
                        "and --init_checkpoint to take over the weights alone"
                    )

    def starting(self, options: TrainOptions, start: Start, team: int) -> Bert:
        drawn_by = 0 if options.swap_pull else team  # Unrelated weights cannot be averaged.
        torch.manual_seed(derive_seed(start.position.seed, "weights", drawn_by))
        model = build_model(self.configs[team])
        if start.snapshot:
            model.load_state_dict(start.snapshot.read(start.source_of(team, options), "model"))
        elif saved := _initial(options, drawn_by):
            # The plan has already reported what is missing, which keeps its fresh values.
            model.load_state_dict(saved.fitted(model.config, lambda _: None), strict=False)
        return model

    def starting_state(self, options: TrainOptions, start: Start, team: int) -> dict[str, Tensor]:
        """What goes with those weights, under a snapshot's names."""
        if start.snapshot:
            state = start.snapshot.read(start.source_of(team, options), "state")
            if start.regrouped:  # These are another team's peers. A fresh swap replaces them.
                state = {k: v for k, v in state.items() if not k.startswith("codistiller.peer.")}
            afresh = options.restart_bias_correction and start.begins_phase
        else:
            state, afresh = self._initial_moments(options, team), True
        return state | ({"optimizer.step": torch.zeros(())} if afresh and state else {})

    def _initial_moments(self, options: TrainOptions, team: int) -> dict[str, Tensor]:
        saved = _initial(options, team) if options.init_moments else None
        if saved is None or not Path(saved.origin).is_file() or find_prefix(Path(saved.origin)):
            return {}
        checkpoint = Checkpoint(Path(saved.origin))
        has_moments = checkpoint.contents.get("optimizer")
        return optimizer_state(checkpoint, self.configs[team]) if has_moments else {}


def limits_of(*configs: BertConfig) -> Limits:
    """What all of these models can take."""
    segments = [config.type_vocab_size for config in configs if hasattr(config, "type_vocab_size")]
    return Limits(
        min(config.vocab_size for config in configs),
        min(config.max_position_embeddings for config in configs),
        min(segments, default=None),
    )


def _initial(options: TrainOptions, team: int) -> SavedModel | None:
    if options.init_checkpoint:
        files = listed_paths(options.config_file) if options.config_file else []
        given = Given(files[team % len(files)] if files else None, options.read_vocabulary())
        return open_model(options.init_checkpoint, team, any_team=True, given=given)
    if options.teacher and options.init_teacher_layers:
        return _layers_of(open_teacher(options.teacher, options), options.init_teacher_layers)
    return None


def _layers_of(teacher: SavedModel, listed: str) -> SavedModel:
    """The teacher with only these layers, in this order."""
    depth, words = teacher.config.num_hidden_layers, [word.strip() for word in listed.split(",")]
    if not set(words) <= set(map(str, range(depth))):
        raise InputError(f"--init_teacher_layers {listed} must list layers from 0 to {depth - 1}")
    config = dataclasses.replace(teacher.config, num_hidden_layers=len(words))
    weights = {}
    for name, blank in skeleton(config).state_dict().items():
        source = re.sub(r"(?<=^layers\.)\d+", lambda layer: words[int(layer[0])], name)
        if source in teacher.weights:
            weights[name] = teacher.weights[source]
        elif source != name:  # The modern encoder's layer 0 has no norm before its attention.
            weights[name] = torch.full(blank.shape, float(name.endswith("weight")))
    return SavedModel(f"layers {listed} of {teacher.origin}", config, weights, teacher.vocabulary)


def _vocabulary(
    options: TrainOptions, initial: SavedModel | None, start: Start, notes: list[str]
) -> Vocabulary | None:
    own = options.read_vocabulary()
    beside = shards_vocabulary(options.input_file) if options.vocab_file else None
    if own and beside and own.tokens != beside.tokens:
        notes.append(f"--vocab_file is used, though the vocab.txt in {options.input_file} differs")
    inherited, origin = (initial.vocabulary, initial.origin) if initial else (None, "")
    if start.snapshot:
        inherited, origin = find_vocabulary(start.snapshot.folder), str(start.snapshot.folder)
    check_same_vocabulary(own, options.input_file, inherited, origin)
    return own or inherited


def _configs(
    options: TrainOptions, size: int | None, saved: list[BertConfig | None]
) -> list[BertConfig]:
    configs = list(filter(None, saved))
    if options.config_file:
        size = configs[0].vocab_size if configs else size
        paths = [
            find_preset(p, ".json", "--config_file") for p in listed_paths(options.config_file)
        ]
        if len(paths) not in (1, len(saved)):
            raise InputError(
                f"--config_file names {len(paths)} models for {len(saved)} team(s); "
                "give one, or one for each team"
            )
        configs = [read_config(path, size) for path in paths] * (len(saved) // len(paths))
    elif not configs:
        raise InputError("give the model's --config_file, or an --init_checkpoint that has one")
    if options.disable_weight_tying:
        return [dataclasses.replace(config, tie_word_embeddings=False) for config in configs]
    return configs


def _check_teams_fit(options: TrainOptions, configs: list[BertConfig]) -> None:
    if len(sizes := {config.vocab_size for config in configs}) > 1:
        raise InputError(
            f"the teams' models have vocab_size {' and '.join(map(str, sorted(sizes)))}, but "
            "they need one vocabulary; leave vocab_size out of each --config_file"
        )
    for flag in ("diloco_steps", "swap_pull"):
        if getattr(options, flag) and len(set(configs)) > 1:
            raise InputError(f"--{flag} averages weights, so every team needs one --config_file")
    shards, (tokens,) = options.tensor_parallel_size, sizes
    if -(-tokens // shards) * (shards - 1) >= tokens:
        raise InputError(f"--tensor_parallel_size {shards} leaves a rank none of {tokens} tokens")

"""Each team's model: its config, its vocabulary and its starting weights."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from codistill.checkpoint.huggingface import match_weights
from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.migrate import migrated
from codistill.checkpoint.resume import ResumePoint
from codistill.checkpoint.snapshot import KINDS, config_setting
from codistill.checkpoint.source import SourceFiles
from codistill.compat.resume import initial_moments
from codistill.config import TrainConfig
from codistill.config.distill import DistillRunConfig
from codistill.data.seeds import derive_seed
from codistill.data.shards.reader import sources_vocabulary, training_vocabulary
from codistill.data.tokenizer.finding import find_vocabulary
from codistill.data.tokenizer.vocabulary import (
    Vocabulary,
    check_given_vocabulary,
    check_same_vocabulary,
)
from codistill.distributed.dtensor import fill_weights
from codistill.distributed.startup import Share, alone, once
from codistill.errors import InputError
from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.models.build import allocate, build_blank_model, build_meta_model, fresh_weights
from codistill.models.config import BertConfig, read_config
from codistill.models.local_init import attending_locally
from codistill.options.presets import find_preset, listed_paths
from codistill.parallel.replica import ParallelDims
from codistill.spec.averaging import choose_averaging
from codistill.spec.start import (
    initial_model,
    new_source,
    one_start,
    resumed_source,
    start_name,
    untrained_heads,
)
from codistill.spec.support import check_support
from codistill.students.narrow import narrowed, with_width
from codistill.teacher.spec import TeacherSpec


@dataclass(frozen=True)
class TeamModels:
    configs: list[BertConfig]
    """For every team, in this job or not."""
    vocabulary: Vocabulary | None
    source_files: SourceFiles = dataclasses.field(default_factory=SourceFiles)
    teacher: TeacherSpec | None = None
    start_name: str | None = None
    """The `--init_checkpoint` as the run first knew it."""
    start: SavedModel | None = None
    """The first weights, where no flag names them."""

    @classmethod
    def choose(
        cls,
        config: TrainConfig,
        resume: ResumePoint,
        teacher: TeacherSpec | None,
        notes: list[str],
        pairs: bool,
        share: Share = alone,
    ) -> Self:
        """Without sentence `pairs` in the data, no model has a next-sentence head."""
        teams = range(config.num_teams)
        initial = [
            initial_model(config, team, teacher) for team in teams if resume.snapshot is None
        ]
        vocabulary = _vocabulary(config, next(iter(initial), None), resume, teacher)
        size = len(vocabulary) if vocabulary else None
        if teacher:
            if teacher.team is not None:
                notes.append(f"the teacher is {teacher.description}")
            teacher.check_vocabulary(vocabulary, config.data.input_file)
            vocabulary, size = vocabulary or teacher.vocabulary, teacher.classes
        if resume.snapshot:
            saved: list[BertConfig | None] = [resume.config_of(team) for team in teams]
        else:
            saved = [each.config if each else None for each in initial]
        configs = _configs(config, size, saved)
        if isinstance(config, DistillRunConfig) and not resume.snapshot:
            widths = zip(configs, config.students.shapes, strict=True)
            configs = [with_width(each, width or each.hidden_size) for each, (_, width) in widths]
        if resume.snapshot and any(each and bool(each.task) != config.has_task for each in saved):
            raise InputError(
                f"{resume.snapshot.folder} belongs to another kind of run; give the command that "
                "began it, or a new --output_dir"
            )
        if not pairs:
            if resume.snapshot and any(c and c != c.without_next_sentence() for c in saved):
                raise InputError(
                    f"{resume.snapshot.folder} has a next-sentence head, which token shards cannot "
                    "train; use a new --output_dir, with that run as --init_checkpoint"
                )
            configs = [each.without_next_sentence() for each in configs]
        _check_teams_fit(config, configs)
        check_support(config, configs, teacher, vocabulary, notes)
        untrained = untrained_heads(config, configs, teacher)
        if resume.snapshot:
            source = resumed_source(resume, untrained)
            name = once(share, lambda: start_name(config, resume, source.start))
        else:
            source = new_source(config, initial, configs, teacher, untrained, notes, share)
            name = config.init.init_checkpoint
        return cls(configs, vocabulary, source, teacher, name)

    @property
    def vocab_size(self) -> int:
        return self.configs[0].vocab_size

    @property
    def heads(self) -> list[str]:
        """Those that every team's model has."""
        first, *others = (build_meta_model(each).heads for each in set(self.configs))
        return [head for head in first if all(head in heads for heads in others)]

    @property
    def differ(self) -> bool:
        return len(set(self.configs)) > 1

    def settings(self, config: TrainConfig) -> dict:
        """The job's first model, and every team's if they differ."""
        every = [config_setting(each) for each in self.configs]
        models = {"model": every[config.job_teams[0]], "models": every if self.differ else None}
        return models | {"init_checkpoint": self.start_name}

    def check_shapes(self, resume: ResumePoint) -> None:
        """A change of model may be allowed, but only one that leaves the parameters as they are."""
        for team, source in resume.sources.items():
            if resume.snapshot and resume.snapshot.config(source) != self.configs[team]:
                weights, origin = resume.snapshot.read(source, "model"), str(resume.snapshot.folder)
                if match_weights(weights, self.configs[team], origin)[0].keys() != weights.keys():
                    raise InputError(
                        f"{origin} has other parameters than this model; use a new --output_dir, "
                        "and --init_checkpoint to take over the weights alone"
                    )

    def starting(
        self,
        config: TrainConfig,
        resume: ResumePoint,
        team: int,
        dims: ParallelDims | None = None,
        sample: Callable[[], Iterable[Batch]] = tuple,
    ) -> Bert:
        """Whole and on the CPU. With `dims`, only this rank's share is made, on its device.

        A narrower student is chosen by what its teacher does on the `sample`.
        """
        drawn_by = 0 if one_start(config) else team
        torch.manual_seed(derive_seed(resume.state.seed, "weights", drawn_by))
        model = build_blank_model(self.configs[team])
        model = dims.place(model) if dims else allocate(model, "cpu")
        if resume.snapshot:
            weights, state = (resume.snapshot.read(resume.sources[team], kind) for kind in KINDS)
            live = {name: state.get(f"ema.live.{name}", w) for name, w in weights.items()}
            saved: SavedModel | None = SavedModel(resume.snapshot.name, model.config, live, None)
        else:
            saved = self.start or initial_model(config, team, self.teacher)
        if saved and self.teacher and isinstance(config, DistillRunConfig):
            if saved.config.hidden_size != model.config.hidden_size:
                saved = narrowed(saved, model.config, sample())
            # The teacher's table suits the words that the text lacks, and updating it is slow.
            if config.has_task and model.config.hidden_size == self.teacher.config.hidden_size:
                model.word_table.requires_grad_(False)
        # The spec has already reported what is missing, which gets fresh values.
        if not saved or saved.fitted(model.config).keys() < model.state_dict().keys():
            fresh = fresh_weights(model)
            if config.init.local_init and not saved:
                fresh = iter(attending_locally(fresh, model.config))
            fill_weights(model, fresh)
        if saved:
            saved.load_into(model)
        if dims:
            dims.broadcast(model)
        return model

    def starting_state(
        self, config: TrainConfig, resume: ResumePoint, team: int
    ) -> dict[str, Tensor]:
        """What goes with those weights, under a snapshot's names."""
        if resume.snapshot:
            state = resume.snapshot.read(resume.sources[team], "state")
            outdated = _outdated(resume, config)
            state = {key: value for key, value in state.items() if not key.startswith(outdated)}
            if "ema.steps" in state:
                averages = resume.snapshot.read(resume.sources[team], "model")
                state |= {f"ema.average.{name}": weight for name, weight in averages.items()}
            afresh = config.legacy.restart_bias_correction and resume.begins_phase
        else:
            takes = config.legacy.init_moments
            saved = initial_model(config, team, self.teacher) if takes else None
            state = initial_moments(Path(saved.origin), self.configs[team]) if saved else {}
            afresh = True
        return state | ({"optimizer.step": torch.zeros(())} if afresh and state else {})


def _outdated(resume: ResumePoint, config: TrainConfig) -> tuple[str, ...]:
    """The prefixes of the saved state that this job has no use for."""
    assert resume.snapshot is not None
    then = migrated(resume.snapshot.settings)
    # What was on its way to or from other teams. Nothing is lost, since it is sent afresh.
    prefixes = ["codistiller.peer."] * resume.regrouped
    if averaging := choose_averaging(config):
        prefixes += averaging.outdated(then, resume.regrouped)
    if (then.get("optimizer") == "muon") != (config.optimizer.name == "muon"):
        prefixes.append("optimizer.")
    return tuple(prefixes)


def _vocabulary(
    config: TrainConfig,
    initial: SavedModel | None,
    resume: ResumePoint,
    teacher: TeacherSpec | None,
) -> Vocabulary | None:
    data, own = config.data, training_vocabulary(config.data)
    inherited, origin = (initial.vocabulary, initial.origin) if initial else (None, "")
    if resume.snapshot:
        inherited, origin = find_vocabulary(resume.snapshot.folder), str(resume.snapshot.folder)
    if own and (data.tokenizer or data.vocab_file):
        flag = "--tokenizer" if data.tokenizer else "--vocab_file"
        check_given_vocabulary(flag, own, inherited, origin)
        if resume.snapshot is None or resume.begins_phase:
            check_given_vocabulary(flag, own, sources_vocabulary(data.sources), data.input_file)
        if teacher:
            check_given_vocabulary(flag, own, teacher.vocabulary, f"the teacher {teacher.origin}")
    check_same_vocabulary(own, data.input_file, inherited, origin)
    if own and inherited and initial and len(inherited) > initial.config.vocab_size:
        return own  # Tokens were added to the model's tokenizer, but not to its embeddings.
    return inherited or own


def _configs(
    config: TrainConfig, size: int | None, saved: list[BertConfig | None]
) -> list[BertConfig]:
    configs = list(filter(None, saved))
    if config.init.config_file:
        size = configs[0].vocab_size if configs else size
        paths = [
            find_preset(p, ".json", "--config_file") for p in listed_paths(config.init.config_file)
        ]
        if len(paths) not in (1, len(saved)):
            raise InputError(
                f"--config_file names {len(paths)} models for {len(saved)} team(s); "
                "give one, or one for each team"
            )
        configs = [read_config(path, size) for path in paths] * (len(saved) // len(paths))
    elif not configs:
        raise InputError("give the model's --config_file, or an --init_checkpoint that has one")
    if config.init.disable_weight_tying:
        return [dataclasses.replace(each, tie_word_embeddings=False) for each in configs]
    return configs


def _check_teams_fit(config: TrainConfig, configs: list[BertConfig]) -> None:
    if len(sizes := {each.vocab_size for each in configs}) > 1:
        raise InputError(
            f"the teams' models have vocab_size {' and '.join(map(str, sorted(sizes)))}, but "
            "they need one vocabulary; leave vocab_size out of each --config_file"
        )
    if one_start(config) and len(set(configs)) > 1:
        raise InputError("--diloco_steps averages weights, so every team needs one --config_file")
    shards, (tokens,) = config.parallel.tensor_parallel_size, sizes
    if -(-tokens // shards) * (shards - 1) >= tokens:
        raise InputError(f"--tensor_parallel_size {shards} leaves a rank none of {tokens} tokens")

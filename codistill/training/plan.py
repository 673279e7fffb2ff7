"""Everything that a job will use, worked out and checked before its first step."""

import dataclasses
import zlib
from contextlib import closing
from dataclasses import dataclass

import torch

from codistill.bert.config import BertConfig, parse_config, read_config
from codistill.bert.pretrained import match_weights
from codistill.data.loader import Samples
from codistill.data.masking import Masker
from codistill.data.rows import Rows
from codistill.data.shards import Reader, Shard, Summary, find_shards, source_folder
from codistill.data.vocabulary import Vocabulary, find_vocabulary
from codistill.errors import InputError
from codistill.recipes import find_preset
from codistill.teams import ranks_per_team
from codistill.training.evaluation import held_out_rows, limits_of
from codistill.training.folder import check_folder
from codistill.training.job.sharing import Share, alone
from codistill.training.metrics import import_tensorboard
from codistill.training.optimizer import import_apex
from codistill.training.options import UNUSED, TrainOptions
from codistill.training.precision import choose_precision
from codistill.training.saved import SavedModel, check_same_vocabulary, open_model
from codistill.training.snapshots.resume import Start, check_unchanged, find_start


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    team_size: int
    config: BertConfig
    precision: str
    vocabulary: Vocabulary | None
    shards: list[Shard]
    summaries: list[Summary]
    masker: Masker | None
    held_out: list[Rows]
    start: Start
    notes: list[str]
    """What the user should know, though it does not stop the job."""

    @property
    def last_step(self) -> int:
        return self.start.position.phase_start + self.options.max_steps

    @property
    def stop_step(self) -> int:
        """Where this job stops, which `--steps_this_run` may put before the phase's end."""
        early = self.options.steps_this_run
        start = self.start.position.phase_start
        return self.last_step if early < 0 else min(self.last_step, start + early)

    @property
    def settings(self) -> dict:
        """What decides the run's course. The data is known by its contents, not by its path."""
        data = {
            "rows": sum(summary.rows for summary in self.summaries),
            "shards": len(self.shards),
            "checksum": zlib.crc32(repr([tuple(each) for each in self.summaries]).encode()),
        }
        model = self.config.to_json()
        del model["architectures"]
        return self.options.settings() | {"model": model, "data": data}

    def samples(self) -> Samples:
        rows = [summary.rows for summary in self.summaries]
        return Samples(self.shards, rows, limits_of(self.config), self.masker)


def make_plan(
    options: TrainOptions, world_size: int, device: torch.device, share: Share = alone
) -> Plan:
    """Read, and never write. With `share`, every rank calls this and they divide the reading."""
    notes = [f"--{name} has no effect" for name in UNUSED if getattr(options, name) is not None]
    team_size = ranks_per_team(world_size, options.team_count)
    micro_batch = _micro_batch(options, team_size)
    if options.apex:
        import_apex()
    if options.tensorboard:
        import_tensorboard()
    splits = share(find_shards, [options.input_file])[0]
    start = find_start(options, notes, share)

    initial = None
    if options.init_checkpoint and start.snapshot is None:
        initial = open_model(options.init_checkpoint)
    vocabulary = _vocabulary(options, initial, start)
    config = _config(options, vocabulary, initial, start)
    if initial:
        initial.fitted(config, notes.append)
    if vocabulary and len(vocabulary) < config.vocab_size - 64:
        notes.append(
            f"the model's vocab_size is {config.vocab_size} but the vocabulary has only "
            f"{len(vocabulary)} tokens; leave vocab_size out of the config to match it"
        )

    with closing(Reader(splits.training, limits_of(config))) as reader:
        summaries = share(reader.summary, range(len(splits.training)))
        filled = [index for index, summary in enumerate(summaries) if summary.rows]
        if not filled:
            raise InputError(
                f"no training rows in {options.input_file}; "
                "training shards have 'training' in their names"
            )
        masker = _masker(options, vocabulary, config, reader, filled[0])
    if vocabulary and len(vocabulary) > config.vocab_size:
        raise InputError(
            f"the vocabulary has {len(vocabulary)} tokens, more than the model's vocab_size of "
            f"{config.vocab_size}; raise that, or leave it out of the config"
        )

    plan = Plan(
        options=options,
        team_size=team_size,
        config=config,
        precision=choose_precision(options.precision, device, config.hidden_size),
        vocabulary=vocabulary,
        shards=splits.training,
        summaries=summaries,
        masker=masker,
        held_out=_held_out(options, splits.test, config, micro_batch),
        start=start,
        notes=notes,
    )
    check_unchanged(start, plan.settings, options)
    if start.snapshot is None or start.snapshot.folder.parent.parent != options.output_dir:
        check_folder(options, plan.settings)
    if start.snapshot and start.snapshot.settings["model"] != plan.settings["model"]:
        _check_shapes(start, config)
    if options.online_distillation != "none" and options.burnin_steps >= plan.last_step:
        notes.append(f"--burnin_steps {options.burnin_steps} outlasts this phase: none distils")
    return plan


def _micro_batch(options: TrainOptions, team_size: int) -> int:
    size, pieces = options.train_batch_size, options.gradient_accumulation_steps
    unit = team_size * pieces
    if size % unit:
        fits = " or ".join(str(n * unit) for n in (size // unit, size // unit + 1) if n)
        micro = f" × {pieces} --gradient_accumulation_steps" * (pieces > 1)
        raise InputError(
            f"--train_batch_size {size} does not divide among a team's {team_size} rank(s){micro}; "
            f"try {fits}"
        )
    return size // unit


def _vocabulary(
    options: TrainOptions, initial: SavedModel | None, start: Start
) -> Vocabulary | None:
    if options.vocab_file:
        own: Vocabulary | None = Vocabulary.read(options.vocab_file)
    else:
        own = find_vocabulary(source_folder(options.input_file))
    inherited, origin = (initial.vocabulary, initial.origin) if initial else (None, "")
    if start.snapshot:
        inherited, origin = find_vocabulary(start.snapshot.folder), str(start.snapshot.folder)
    check_same_vocabulary(own, options.input_file, inherited, origin)
    return own or inherited


def _config(
    options: TrainOptions, vocabulary: Vocabulary | None, initial: SavedModel | None, start: Start
) -> BertConfig:
    saved = initial.config if initial else None
    if start.snapshot:
        saved = parse_config(start.snapshot.settings["model"], str(start.snapshot.folder))
    if options.config_file:
        size = saved.vocab_size if saved else len(vocabulary) if vocabulary else None
        config = read_config(find_preset(options.config_file, ".json", "--config_file"), size)
    elif saved:
        config = saved
    else:
        raise InputError("give the model's --config_file, or an --init_checkpoint that has one")
    untied = dataclasses.replace(config, tie_word_embeddings=False)
    return untied if options.disable_weight_tying else config


def _check_shapes(start: Start, config: BertConfig) -> None:
    """A change of model may be allowed, but only one that leaves the parameters as they are."""
    assert start.snapshot is not None
    weights, origin = start.snapshot.read(start.sources[0], "model"), str(start.snapshot.folder)
    if match_weights(weights, config, origin)[0].keys() != weights.keys():
        raise InputError(
            f"{origin} has other parameters than this model; use a new --output_dir, "
            "and --init_checkpoint to take over the weights alone"
        )


def _masker(
    options: TrainOptions,
    vocabulary: Vocabulary | None,
    config: BertConfig,
    reader: Reader,
    shard: int,
) -> Masker | None:
    if not options.dynamic_masking:
        return None
    if vocabulary:
        return Masker.from_vocabulary(vocabulary, options.whole_word_masking)
    if options.whole_word_masking:
        raise InputError("--whole_word_masking needs --vocab_file, to tell where words begin")
    return Masker.from_rows(reader.block(shard, 0), config.vocab_size)


def _held_out(
    options: TrainOptions, shards: list[Shard], config: BertConfig, micro_batch: int
) -> list[Rows]:
    if options.eval_dir:
        shards = find_shards(options.eval_dir).for_evaluation
    size = options.eval_batch_size or micro_batch
    batches = list(held_out_rows(shards, config, options.num_eval_examples, size))
    if options.eval_steps and not batches:
        raise InputError(
            f"--eval_steps needs held-out rows, but {options.eval_dir or options.input_file} has "
            "none in shards with 'test' in their names; give --eval_dir, or --eval_steps 0"
        )
    return batches

"""The defaults that depend on the model and the data. Whatever someone has chosen stands."""

import math
from collections.abc import Sequence

from codistill.checkpoint.resume import ResumePoint
from codistill.config import STORED, TRAINED, TrainConfig
from codistill.errors import InputError
from codistill.models.build import parameter_count
from codistill.models.families import BertConfig, ModernConfig
from codistill.optim.schedule import auto_learning_rate
from codistill.options.fields import MOST_STEPS
from codistill.options.layers import DEFAULT
from codistill.spec.data import TrainingData
from codistill.spec.models import TeamModels

_MOST_EPOCHS = 20
"""A new model's held-out loss is near its lowest after so many, and rises with many more."""
_TOKENS_PER_PARAMETER = 100
_FEWEST_STEPS = 1000
"""A short run learns more from its tokens in more steps, so its batch is halved to get these."""
_SMALLEST_BATCH = 4
_TRAINED_RATE = 5e-5
_SECONDS_BETWEEN_SNAPSHOTS, _GPU_FLOPS, _SHORTEST_STEP = 60, 2e14, 0.01
_EVALUATIONS = 20
_LONGEST_INTERVAL = 1000


def with_schedule(
    config: TrainConfig, models: TeamModels, data: TrainingData, resume: ResumePoint, dp_size: int
) -> TrainConfig:
    """With its batch, its length in steps, and its learning rate."""
    unit = dp_size * config.data.gradient_accumulation_steps
    batch, schedule = config.data.train_batch_size, config.schedule
    if config.origin("train_batch_size") in (DEFAULT, TRAINED) and batch % unit:
        batch = unit * math.ceil(batch / unit)
        config = config.choosing("the ranks and micro-batches", train_batch_size=batch)

    if schedule.max_tokens:
        config = _lasting(config, "--max_tokens", schedule.max_tokens / data.tokens_per_sample)
    elif schedule.epochs:
        config = _lasting(config, "--epochs", schedule.epochs * data.size)
    elif resume.snapshot and resume.begins_phase:
        steps = math.ceil(resume.snapshot.position.phase_step / 10)
        config = config.implying("a tenth of phase 1", max_steps=steps)
    elif "max_steps" not in config.origins:
        tokens = _TOKENS_PER_PARAMETER * max(map(parameter_count, models.configs))
        samples = min(_MOST_EPOCHS * data.size, tokens / data.tokens_per_sample)
        while (
            samples < _FEWEST_STEPS * batch and batch > _SMALLEST_BATCH and not batch % (2 * unit)
        ):
            batch //= 2
        if batch < config.data.train_batch_size:
            config = config.implying("the length of the text", train_batch_size=batch)
        config = _lasting(config, "the sizes of the text and the model", samples)

    if schedule.learning_rate != "auto":
        return config
    if resume.snapshot:  # A phase keeps the rate with which it began, even if it is made longer.
        rate = resume.snapshot.settings.get("learning_rate", _TRAINED_RATE)
        if resume.begins_phase:
            return config.choosing("a quarter of phase 1's", learning_rate=rate / 4)
        return config.choosing(STORED.name, learning_rate=rate)
    if config.starts_trained:  # A new model's rate would undo what it has learnt.
        return config.choosing(TRAINED.name, learning_rate=_TRAINED_RATE)
    tokens_in_step = config.data.train_batch_size * data.tokens_per_sample
    trained = [models.configs[team] for team in config.job_teams]
    rate = min(
        _auto_rate(config, each, tokens_in_step, config.schedule.max_steps) for each in trained
    )
    return config.choosing("the model's width, the batch and the length", learning_rate=rate)


def relative_rates(config: TrainConfig, models: Sequence[BertConfig]) -> list[float]:
    """Each one's automatic rate over the lowest. The run's length has no say, as it may change."""
    rates = [_auto_rate(config, each, 1 << 14, 10_000) for each in models]
    return [rate / min(rates) for rate in rates]


def _auto_rate(config: TrainConfig, model: BertConfig, tokens: float, steps: int) -> float:
    post_norm = 0 if isinstance(model, ModernConfig) else model.num_hidden_layers
    return auto_learning_rate(config.optimizer.name, model.hidden_size, post_norm, tokens, steps)


def _lasting(config: TrainConfig, cause: str, samples: float) -> TrainConfig:
    steps = math.ceil(samples / config.data.train_batch_size)
    if steps > MOST_STEPS:
        raise InputError(f"{cause} asks for {steps:,} steps, and a run may have {MOST_STEPS:,}")
    return config.choosing(cause, max_steps=steps)


def with_team_settings(config: TrainConfig, data: TrainingData) -> TrainConfig:
    """An older copy of a peer regularises better. The more the text repeats, the more it helps."""
    distill, steps = config.distill, config.schedule.max_steps
    if not distill.enabled:
        return config
    tenth = max(1, steps // 10)
    config = config.implying("a tenth of the run", burnin_steps=tenth)
    if distill.swaps_weights:
        every = max(distill.delay or 0, min(tenth, _LONGEST_INTERVAL))
        config = config.implying("a tenth of the run", distillation_steps=every)
    if config.teacher.enabled or distill.family:  # They teach with more than a peer knows.
        return config
    epochs = steps * config.data.train_batch_size / data.size
    weight = 0.3 if epochs < 4 else 1.0 if epochs < 40 else 3.0
    return config.implying("how often the text repeats", distillation_weight=weight)


def with_snapshots(
    config: TrainConfig, models: TeamModels, data: TrainingData, dp_size: int
) -> TrainConfig:
    """For GPUs, on which a hundred steps may take less time than writing one snapshot."""
    tokens = config.data.train_batch_size * data.tokens_per_sample / dp_size
    seconds = 6 * max(map(parameter_count, models.configs)) * tokens / _GPU_FLOPS
    hundreds = math.ceil(_SECONDS_BETWEEN_SNAPSHOTS / max(seconds, _SHORTEST_STEP) / 100)
    return config.implying("about a minute on a GPU", num_steps_per_checkpoint=100 * hundreds)


def with_evaluations(config: TrainConfig, data: TrainingData) -> TrainConfig:
    """Often enough to find the best snapshot, in no more than about a tenth of the time."""
    if not data.held_out:
        return config
    tokens = sum(int(batch.lengths.sum()) for source in data.held_out for batch in source.batches)
    # A forward pass costs a third of a step.
    affordable = 10 / 3 * tokens / (config.data.train_batch_size * data.tokens_per_sample)
    wanted = min(config.schedule.max_steps / _EVALUATIONS, _LONGEST_INTERVAL)
    every = math.ceil(max(wanted, affordable))
    return config.implying("the run's length and the held-out text", eval_steps=every)

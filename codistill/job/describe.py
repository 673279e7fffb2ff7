"""A run's spec in words, for start-up and for `--dry_run`."""

from codistill.comm.payloads import default_tokens, row_bytes
from codistill.config import TrainConfig
from codistill.models.build import parameter_count
from codistill.models.config import BertConfig
from codistill.spec.averaging import choose_averaging
from codistill.spec.data import TrainingData
from codistill.spec.run import RunSpec
from codistill.spec.start import one_start
from codistill.spec.teacher import teacher_divergence
from codistill.teacher.spec import TeacherSpec
from codistill.training.builders import build_schedule

_DIRECTIONS = {False: "forward_kl", True: "reverse_kl"}


def describe(spec: RunSpec, device: str) -> str:
    config, saving, steps = spec.config, spec.config.checkpoint, spec.config.schedule.max_steps
    teams, size, batch = len(config.job_teams), spec.team_size, config.data.train_batch_size
    accumulation = config.data.gradient_accumulation_steps
    configs = spec.models.configs[: None if spec.models.differ else 1]
    shards, grouped = config.parallel.tensor_parallel_size, config.parallel.layer_shards > 1
    layout = f", {'layers and ' * grouped}vocabulary in {shards} shards" * (shards > 1)
    layout += ", FSDP" * config.parallel.fsdp
    layout += ", compiled" * spec.execution.compiled + " and replayed" * spec.execution.replayed
    schedule = build_schedule(config)
    flat_steps = config.schedule.flat_steps
    flat = f"flat until step {flat_steps[-1]:,}, " if flat_steps else ""
    every = f"a snapshot every {saving.every:,} steps"
    held_out = len(spec.data.tests.rows) if spec.data.tests else sum(p.size for p in spec.held_out)
    sources = _sources(spec.data, steps * batch, config.data.extra_masking)
    times = "on the same" if config.distill.family else "×"
    lines = {
        "dialect": config.legacy.dialect,
        "teams": f"{teams} {times} {size} rank(s), on {device} in {spec.precision}{layout}",
        "exchange": _exchange(spec),
        "global batch": f"{config.groups * batch:,} sequences: {batch:,} a team, "
        f"as {accumulation} × {batch // spec.dp_size // accumulation} on each "
        + (f"group of {shards} ranks" if grouped else "rank"),
        "model": "; ".join(map(_model, configs)),
        **({"teacher": _teacher(spec.teacher, config)} if spec.teacher else {}),
        "weights": _weights(spec),
        "schedule": f"phase {saving.phase}, {steps:,} steps of {config.optimizer.name}: "
        f"warm-up to {schedule.peak:g} over {schedule.warmup * schedule.steps:,.0f}, "
        f"{flat}then decay of power {schedule.power:g}",
        "text" if config.has_task else "shards": f"\n{'':14}".join(sources),
        "held out": f"{held_out:,} rows" if held_out else "nothing",
        "output": f"{saving.output_dir}, {'no snapshots' if saving.skip_checkpoint else every}",
    }
    notes = [f"{'note':13} {note}" for note in spec.notes]
    return "\n".join([f"{name:13} {text}" for name, text in lines.items()] + notes)


def _sources(data: TrainingData, samples: int, extra_masking: float) -> list[str]:
    lines = []
    for source, share in zip(data.sources, data.shares, strict=True):
        masked = f"{source.masked:.0%} masked, " * bool(source.masked)
        if extra_masking:
            at_first = min(1, source.masked + extra_masking)
            masked = f"{at_first:.0%} masked, falling to {source.masked:.0%}, "
        lines.append(
            f"{source.about}, {masked}{f'{share:.0%} of the samples, ' * (share < 1)}"
            f"{_rounded(samples * share / source.size)} epochs a team"
        )
    return lines


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _model(model: BertConfig) -> str:
    return (
        f"{model.model_type}, {model.num_hidden_layers} layers × {model.hidden_size}, "
        f"{model.vocab_size:,} tokens, {parameter_count(model) / 1e6:.1f}M parameters"
    )


def _teacher(teacher: TeacherSpec, config: TrainConfig) -> str:
    place = f"on {config.teacher.ranks} rank(s)" if config.teacher.ranks else "on every rank"
    if cache := teacher.cache:
        place = f"as {f'its top {cache.top_k}' if cache.top_k else 'states'} in {cache.folder}"
    how = teacher_divergence(config)
    loss = (
        f"{_DIRECTIONS[how.reverse]} at weight {how.weight:g}, temperature {how.temperature:g}"
        if teacher.heads
        else f"hidden states at weight {teacher.hidden_weight:g}"
    )
    if task := teacher.config.task:
        kind = task.kind.replace("odds", "scores")
        loss = f"its {kind} at weight {how.weight:g}"
    return f"{teacher.origin} ({_model(teacher.config)}) in {teacher.precision}, {place}; {loss}"


def _exchange(spec: RunSpec) -> str:
    config, exchange = spec.config, spec.config.distill
    parts = []
    if exchange.enabled:
        ring = ", in a ring" * (exchange.topology == "ring")
        parts += [
            f"{_traffic(spec)}{ring}, from step {exchange.burnin_steps:,}",
            f"{_DIRECTIONS[exchange.reverse]} at weight {exchange.weight:g}, "
            f"temperature {exchange.temperature:g}",
        ]
    if averaging := choose_averaging(config):
        parts.append(averaging.describe())
    return "; ".join(parts) or "none" + ": the teams train independently" * (config.num_teams > 1)


def _traffic(spec: RunSpec) -> str:
    config, exchange, classes = spec.config, spec.config.distill, spec.models.vocab_size
    if exchange.family:
        return "each model learns from the next larger"
    if exchange.compact:
        tokens = exchange.payload_size or default_tokens(exchange.payload, classes)
        size = row_bytes(exchange.payload, tokens, classes)
        return f"{tokens} {exchange.payload} tokens ({size} bytes) a prediction, on shared batches"
    if exchange.exchanges_logits:
        return "logits every step, on shared batches"
    weights = f"{exchange.wire_format} weights every {exchange.every:,} steps"
    if config.distill.folder:
        return (
            f"team {config.distill.team_index} of {config.num_teams} in {config.distill.folder}: "
            f"{weights}, good for {exchange.staleness_limit:,}"
        )
    return weights + f", used {exchange.steps_in_flight:,} later" * exchange.overlaps


def _weights(spec: RunSpec) -> str:
    resume = spec.resume
    if resume.snapshot:
        taken = f", as saved teams {','.join(map(str, resume.sources.values()))}" * resume.regrouped
        return f"resuming from {resume.snapshot.name}{taken}"
    if spec.config.init.init_checkpoint:
        return f"from {spec.config.init.init_checkpoint}"
    if spec.config.teacher.init_teacher_layers:
        return f"from the teacher's layers {spec.config.teacher.init_teacher_layers}"
    if spec.config.starts_trained:
        return "cut out of the teacher"
    if spec.config.averages_between_jobs:
        return f"the other teams', or else fresh from seed {resume.state.seed}"
    if spec.config.num_teams > 1 and one_start(spec.config):
        return f"fresh, and the same in every team, from seed {resume.state.seed}"
    return f"fresh for each team, from seed {resume.state.seed}"

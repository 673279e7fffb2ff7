"""A plan in words, for start-up and for `--dry_run`."""

from codistill.bert.config import BertConfig
from codistill.bert.model import parameter_count
from codistill.exchange.folder import patience
from codistill.exchange.payloads import row_bytes, tokens_for
from codistill.training.options import TrainOptions
from codistill.training.plan import Plan
from codistill.training.schedule import Schedule
from codistill.training.teacher.choice import Teacher


def describe(plan: Plan, device: str) -> str:
    options = plan.options
    teams, size, batch = len(options.job_teams), plan.team_size, options.train_batch_size
    pieces = options.gradient_accumulation_steps
    configs = plan.models.configs[: None if plan.models.differ else 1]
    shards = options.tensor_parallel_size
    layout = f", vocabulary in {shards} shards" * (shards > 1) + ", FSDP" * options.fsdp
    layout += ", compiled" * options.compile
    rows = plan.settings["data"]["rows"]
    schedule = Schedule.from_options(options)
    every = f"a snapshot every {options.num_steps_per_checkpoint:,} steps"
    held_out = sum(part.size for part in plan.held_out)
    lines = {
        "dialect": options.dialect,
        "teams": f"{teams} × {size} rank(s), on {device} in {plan.precision}{layout}",
        "exchange": _exchange(plan),
        "global batch": f"{teams * batch:,} sequences: {batch:,} a team, "
        f"as {pieces} × {batch // size // pieces} on each rank",
        "model": "; ".join(map(_model, configs)),
        **({"teacher": _teacher(plan.teacher, options)} if plan.teacher else {}),
        "weights": _weights(plan),
        "schedule": f"phase {options.phase}, {options.max_steps:,} steps of {options.optimizer}: "
        f"warm-up to {schedule.peak:g} over {schedule.warmup * schedule.steps:,.0f}, "
        f"then decay of power {schedule.power:g}",
        "shards": f"{len(plan.shards):,} in {options.input_file}: {rows:,} rows of up to "
        f"{max(summary.length for summary in plan.summaries)} tokens, "
        f"{'fresh' if plan.masker else 'stored'} masks, "
        f"{options.max_steps * batch / rows:.2g} epochs a team",
        "held out": f"{held_out:,} rows" if held_out else "nothing",
        "output": f"{options.output_dir}, {'no snapshots' if options.skip_checkpoint else every}",
    }
    notes = [f"{'note':13} {note}" for note in plan.notes]
    return "\n".join([f"{name:13} {text}" for name, text in lines.items()] + notes)


def _model(config: BertConfig) -> str:
    return (
        f"{config.model_type}, {config.num_hidden_layers} layers × {config.hidden_size}, "
        f"{config.vocab_size:,} tokens, {parameter_count(config) / 1e6:.1f}M parameters"
    )


def _teacher(teacher: Teacher, options: TrainOptions) -> str:
    place = f"on {options.teacher_ranks} rank(s)" if options.teacher_ranks else "on every rank"
    if cache := teacher.cache:
        place = f"as {f'its top {cache.top_k}' if cache.top_k else 'states'} in {cache.folder}"
    how = options.teacher_divergence
    return (
        f"{teacher.origin} ({_model(teacher.config)}) in {teacher.precision}, {place}; "
        f"{'kl_divergence' if how.reverse else 'cross_entropy'} at weight {how.weight:g}, "
        f"temperature {how.temperature:g}"
    )


def _exchange(plan: Plan) -> str:
    options, exchange = plan.options, plan.options.exchange
    parts = []
    if exchange.mode != "none":
        ring = ", in a ring" * (exchange.topology == "ring")
        parts += [
            f"{_traffic(plan)}{ring}, from step {exchange.burnin_steps:,}",
            f"{exchange.loss_name} at weight {exchange.weight:g}, "
            f"temperature {exchange.temperature:g}",
        ]
    if options.diloco_steps:
        parts.append(
            f"DiLoCo every {options.diloco_steps:,} steps at rate {options.diloco_lr:g}, "
            f"momentum {options.diloco_momentum:g}"
        )
    return "; ".join(parts) or "none" + ": the teams train independently" * (options.team_count > 1)


def _traffic(plan: Plan) -> str:
    options, exchange, classes = plan.options, plan.options.exchange, plan.models.vocab_size
    if exchange.payload != "dense":
        tokens = tokens_for(exchange, classes)
        size = row_bytes(exchange.payload, tokens, classes)
        return f"{tokens} {exchange.payload} tokens ({size} bytes) a prediction, on shared batches"
    if exchange.mode == "logit":
        return "logits every step, on shared batches"
    weights = f"{exchange.wire_format} weights every {exchange.every:,} steps"
    if options.exchange_dir:
        limit = patience(options.max_staleness, exchange)
        return (
            f"team {options.team_index} of {options.team_count} in {options.exchange_dir}: "
            f"{weights}, good for {limit:,}"
        )
    return weights + f", used {exchange.steps_in_flight:,} later" * (exchange.mode == "overlap")


def _weights(plan: Plan) -> str:
    start = plan.start
    if start.snapshot:
        taken = f", as saved teams {','.join(map(str, start.sources))}" * start.regrouped
        return f"resuming from {start.snapshot.name}{taken}"
    if plan.options.init_checkpoint:
        return f"from {plan.options.init_checkpoint}"
    if plan.options.init_teacher_layers:
        return f"from the teacher's layers {plan.options.init_teacher_layers}"
    return f"fresh for each team, from seed {start.position.seed}"

"""A plan in words, for start-up and for `--dry_run`."""

from codistill.bert.model import skeleton
from codistill.training.plan import Plan
from codistill.training.schedule import Schedule


def describe(plan: Plan, device: str) -> str:
    options, config = plan.options, plan.config
    teams, size, batch = options.team_count, plan.team_size, options.train_batch_size
    pieces = options.gradient_accumulation_steps
    parameters = sum(weight.numel() for weight in skeleton(config).parameters())
    rows = plan.settings["data"]["rows"]
    schedule = Schedule.from_options(options)
    held_out = sum(part.size for part in plan.held_out)
    lines = {
        "teams": f"{teams} × {size} rank(s), on {device} in {plan.precision}",
        "exchange": _exchange(plan),
        "global batch": f"{teams * batch:,} sequences: {batch:,} a team, "
        f"as {pieces} × {batch // size // pieces} on each rank",
        "model": f"{config.model_type}, {config.num_hidden_layers} layers × {config.hidden_size}, "
        f"{config.vocab_size:,} tokens, {parameters / 1e6:.1f}M parameters",
        "weights": _weights(plan),
        "schedule": f"phase {options.phase}, {schedule.steps:,} steps of {options.optimizer}: "
        f"warm-up to {schedule.peak:g} over {schedule.warmup * schedule.steps:,.0f}, "
        f"then decay of power {schedule.power:g}",
        "shards": f"{len(plan.shards):,} in {options.input_file}: {rows:,} rows of up to "
        f"{max(summary.length for summary in plan.summaries)} tokens, "
        f"{'fresh' if plan.masker else 'stored'} masks, "
        f"{schedule.steps * batch / rows:.2g} epochs a team",
        "held out": f"{held_out:,} rows" if held_out else "nothing",
        "output": f"{options.output_dir}, a snapshot every "
        f"{options.num_steps_per_checkpoint:,} steps",
    }
    notes = [f"{'note':13} {note}" for note in plan.notes]
    return "\n".join([f"{name:13} {text}" for name, text in lines.items()] + notes)


def _exchange(plan: Plan) -> str:
    options = plan.options
    if options.online_distillation == "none":
        return "none" + ": the teams train independently" * (options.team_count > 1)
    what = {
        "original": f"weights every {options.distillation_steps:,} steps",
        "logit": "logits every step, on shared batches",
    }[options.online_distillation]
    return (
        f"{what}, from step {options.burnin_steps:,}; {options.distillation_loss} at weight "
        f"{options.distillation_weight:g}, temperature {options.distillation_temperature:g}"
    )


def _weights(plan: Plan) -> str:
    start = plan.start
    if start.snapshot:
        taken = f", as saved teams {','.join(map(str, start.sources))}" * start.regrouped
        return f"resuming from {start.snapshot.folder}{taken}"
    if plan.options.init_checkpoint:
        return f"from {plan.options.init_checkpoint}"
    return f"fresh for each team, from seed {start.position.seed}"

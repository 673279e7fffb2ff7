"""Training each method from each seed, and reading what came of it."""

import dataclasses
import os
from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from statistics import mean
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from codistill.bert.batch import Batch
from codistill.bert.model import parameter_count
from codistill.comparison.methods import Method
from codistill.comparison.results import Comparison, Outcome, Run
from codistill.data.rows import Rows
from codistill.errors import InputError
from codistill.flags import as_flags
from codistill.host import available_cores
from codistill.losses import dense
from codistill.teams import accelerator
from codistill.training.evaluation import evaluate, evaluation_shards, held_out_rows
from codistill.training.job.launch import launch_locally
from codistill.training.metrics import metrics_path, rows_until
from codistill.training.plan import Plan, make_plan
from codistill.training.saved import open_model

_PEER_COST = 1 / 3  # A forward pass, as a share of a forward and a backward.


def compare(
    methods: Sequence[Method], seeds: Sequence[int], test_file: str | None, into: Comparison
) -> None:
    """Finished runs are kept, and a stopped one resumes. `into` is saved after each."""
    trials = list(product(dict.fromkeys(seeds), methods))
    plans = [_plan(method, seed, into.folder) for seed, method in trials]  # Refuse before any run.
    test = _test_rows(test_file, plans[0])
    most = max(method.options.num_ranks or 1 for method in methods)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cores() // most)))
    guesses: dict[str, list[Tensor]] = {method.name: [] for method in methods}
    for number, ((seed, method), plan) in enumerate(zip(trials, plans, strict=True), 1):
        options = plan.options
        if plan.start.position.step < plan.last_step:
            print(f"run {number} of {len(trials)}: {method.name}, seed {seed}", flush=True)
            launch_locally(as_flags(options), options.num_ranks or 1)
            if _plan(method, seed, into.folder).start.position.step < plan.last_step:
                raise InputError(f"{options.output_dir} stopped early; the same command goes on")
        models = (open_model(str(options.output_dir), team).model() for team in options.job_teams)
        losses = [evaluate(m.to(accelerator()), test, "fp32") for m in (models if test else ())]
        test_loss = _finite(mean(each["eval_mlm_loss"] for each in losses)) if losses else None
        outcome = into.outcomes.setdefault(method.name, _blank(method))
        outcome.runs.append(_read(method, plan, test_loss))
        if len(seeds) > 1:
            guesses[method.name].append(_guesses(options.output_dir, test or plan.held_out))
            shares = [(a != b).double().mean() for a, b in combinations(guesses[method.name], 2)]
            outcome.disagreement = mean(map(float, shares)) if shares else None
        into.save()


def _plan(method: Method, seed: int, folder: Path) -> Plan:
    output = folder / "runs" / f"{quote(method.name, safe='')}.{seed}"
    options = dataclasses.replace(method.options, seed=seed, output_dir=output)
    return make_plan(options, options.num_ranks or 1, accelerator())


def _test_rows(source: str | None, plan: Plan) -> list[Rows]:
    if source is None:
        return []
    shards = evaluation_shards(source, plan.models.vocabulary, plan.options.input_file)
    most = plan.options.num_eval_examples
    if rows := list(held_out_rows(shards, plan.limits, most, plan.held_out[0].size)):
        return rows
    raise InputError(f"--test_file {source} has no rows")


def _blank(method: Method) -> Outcome:
    options = method.options
    hidden = options.exchange.steps_in_flight / options.distillation_steps
    if options.team_count == 1 or options.online_distillation == "logit":
        hidden = 1
    local = "--output_dir", "--input_file", "--eval_dir", "--vocab_file", "--config_file"
    flags = [flag for flag in as_flags(options) if not flag.startswith(local)]
    return Outcome(flags, 0 if options.diloco_steps else hidden, [])


def _read(method: Method, plan: Plan, test_loss: float | None) -> Run:
    options, exchange = plan.options, plan.options.exchange
    teams = [
        list(rows_until(metrics_path(options.output_dir, team), plan.last_step))
        for team in options.job_teams
    ]
    steps = np.array([row["step"] for row in teams[0] if "eval_mlm_loss" in row])

    def at_evaluations(key: str) -> np.ndarray:
        """The teams' mean. A total is interpolated where no training row falls on that step."""
        points = ([(0, 0), *((r["step"], r[key]) for r in rows if key in r)] for rows in teams)
        return np.mean([np.interp(steps, *np.array(each, float).T) for each in points], 0)

    sent = at_evaluations("cross_team_bytes")
    if method.sides > options.team_count:  # Each side's share of a ring all-reduce in fp32.
        size = 4 * parameter_count(plan.models.configs[0])
        sent = steps * size * 2 * (method.sides - 1) / method.sides
    peers = len(exchange.peers_of(0, options.team_count)) * exchange.runs_peers
    with_peers = np.maximum(0, steps - exchange.burnin_steps - exchange.steps_in_flight)
    work = options.team_count * options.train_batch_size * (steps + with_peers * peers * _PEER_COST)
    pauses = at_evaluations("evaluation_seconds") + at_evaluations("snapshot_seconds")
    series = at_evaluations("eval_mlm_loss"), work, at_evaluations("elapsed_seconds") - pauses, sent
    loss, sequences, seconds, sent_so_far = (each.round(5).tolist() for each in series)
    loss = [_finite(value) for value in loss]
    return Run(options.seed, steps.tolist(), loss, sequences, seconds, sent_so_far, test_loss)


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None


@torch.no_grad()
def _guesses(run: Path, rows: Sequence[Rows]) -> Tensor:
    """The first team's best guess at each masked token."""
    model = open_model(str(run)).model().to(device := accelerator())
    return torch.cat([dense(model(Batch.pack(*r).to(device))["mlm"]).argmax(1) for r in rows])

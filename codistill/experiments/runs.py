"""Training each method from each seed, and reading what came of it."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, product
from pathlib import Path
from statistics import mean
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from codistill.checkpoint.loading import SavedModel, open_model
from codistill.checkpoint.snapshot import snapshot_folders
from codistill.config import TrainConfig
from codistill.data.rows import Rows
from codistill.distributed.host import available_cores
from codistill.distributed.launch import launch_locally
from codistill.distributed.teams import accelerator
from codistill.errors import InputError
from codistill.eval.held_out import evaluate, evaluation_shards, held_out_rows
from codistill.experiments.methods import Method, chosen_values
from codistill.experiments.results import Comparison, Outcome, Run
from codistill.experiments.scores import SUBFOLDER, Scores
from codistill.experiments.scoring import check_folder, score
from codistill.experiments.suite import read_suite
from codistill.finetuning.config import FinetuneConfig, SuiteConfig
from codistill.losses import dense
from codistill.metrics.jsonl import metrics_path, rows_until
from codistill.models.batch import Batch
from codistill.models.build import parameter_count
from codistill.options.flags import as_flags
from codistill.spec.averaging import choose_averaging
from codistill.spec.run import RunSpec, build_run_spec
from codistill.sync.diloco import all_reduce_bytes

_PEER_COST = 1 / 3  # A forward pass, as a share of a forward and a backward.

Parse = Callable[[Sequence[str]], TrainConfig]
"""From the words of `train` to its config."""


def compare(
    methods: Sequence[Method],
    seeds: Sequence[int],
    test_file: str | None,
    into: Comparison,
    parse: Parse,
) -> None:
    """Finished runs are kept, and a stopped one resumes. `into` is saved after each."""
    trials = list(product(dict.fromkeys(seeds), methods))
    commands = [_flags(method, seed, into.folder) for seed, method in trials]
    specs = [_spec(parse(flags)) for flags in commands]  # Refuse before any run.
    test = _test_rows(test_file, specs[0])
    most = max(method.config.parallel.num_ranks or 1 for method in methods)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cores() // most)))
    predictions: dict[str, list[Tensor]] = {method.name: [] for method in methods}
    for index, (seed, method) in enumerate(trials):
        flags, spec, config = commands[index], specs[index], specs[index].config
        if spec.resume.state.step < spec.last_step:
            print(f"run {index + 1} of {len(trials)}: {method.name}, seed {seed}", flush=True)
            launch_locally(["train", *flags], config.parallel.num_ranks or 1)
            if _spec(parse(flags)).resume.state.step < spec.last_step:
                raise InputError(
                    f"{config.checkpoint.output_dir} stopped early; the same command goes on"
                )
        models = (_final(config.checkpoint.output_dir, team).model() for team in config.job_teams)
        losses = [evaluate(m.to(accelerator()), test, "fp32") for m in (models if test else ())]
        test_loss = _finite(mean(each["eval_mlm_loss"] for each in losses)) if losses else None
        outcome = into.outcomes.setdefault(method.name, _blank(config))
        outcome.runs.append(_read(method, spec, test_loss))
        if len(seeds) > 1:
            predictions[method.name].append(
                _predictions(config.checkpoint.output_dir, test or spec.held_out)
            )
            shares = [
                (a != b).double().mean() for a, b in combinations(predictions[method.name], 2)
            ]
            outcome.disagreement = mean(map(float, shares)) if shares else None
        into.save()


def plan_scoring(
    methods: Sequence[Method], seeds: Sequence[int], config: SuiteConfig, folder: Path, parse: Parse
) -> Callable[[], Scores]:
    """Check the tasks now, and return the function that scores the finished runs.

    Each run's first team is fine-tuned once, from the run's seed.
    """
    suite = read_suite(config)
    check_folder(folder / SUBFOLDER)
    if _spec(parse(_flags(methods[0], seeds[0], folder))).models.vocabulary is None:
        raise InputError("--tasks needs the shards' tokenizer; give its vocab.txt as --vocab_file")

    def trained(method: Method, seed: int) -> SavedModel:
        return _final(_run_folder(method, seed, folder))

    models = {method.name: partial(trained, method) for method in methods}
    finetune = config.shortened(FinetuneConfig())
    return partial(score, models, suite, seeds, finetune, folder / SUBFOLDER)


def _run_folder(method: Method, seed: int, folder: Path) -> Path:
    return folder / "runs" / f"{quote(method.name, safe='')}.{seed}"


def _final(run: Path, team: int = 0) -> SavedModel:
    """Not the best: that would favour the methods that have more teams to choose from."""
    return open_model(str(run), team, max(snapshot_folders(run)))


def _flags(method: Method, seed: int, folder: Path) -> list[str]:
    own = {"seed": seed, "output_dir": _run_folder(method, seed, folder)}
    return as_flags(chosen_values(method.config) | own)


def _spec(config: TrainConfig) -> RunSpec:
    return build_run_spec(config, config.parallel.num_ranks or 1, accelerator())


def _test_rows(source: str | None, spec: RunSpec) -> list[Rows]:
    if source is None:
        return []
    shards = evaluation_shards(source, spec.models.vocabulary, spec.config.data.input_file)
    most = spec.config.eval.num_eval_examples
    if rows := list(held_out_rows(shards, spec.limits, most, spec.held_out[0].size)):
        return rows
    raise InputError(f"--test_file {source} has no rows")


def _blank(config: TrainConfig) -> Outcome:
    local = "--output_dir", "--input_file", "--eval_dir", "--vocab_file", "--config_file", "--seed"
    flags = [flag for flag in as_flags(chosen_values(config)) if not flag.startswith(local)]
    return Outcome(flags, hidden_share(config), [])


def hidden_share(config: TrainConfig) -> float:
    """The share of its computing time during which a method's traffic travels."""
    shares, distill = [1.0], config.distill
    if distill.swaps_weights:
        shares.append(distill.steps_in_flight / distill.every)
    if averaging := choose_averaging(config):
        # Only the timing matters here, so a model of any size will do.
        shares.append(sum(each.steps_in_flight / each.every for each in averaging.traffic(1)))
    return min(shares)


def _read(method: Method, spec: RunSpec, test_loss: float | None) -> Run:
    config, exchange = spec.config, spec.config.distill
    teams = [
        list(rows_until(metrics_path(config.checkpoint.output_dir, team), spec.last_step))
        for team in config.job_teams
    ]
    steps = np.array([row["step"] for row in teams[0] if "eval_mlm_loss" in row])

    def at_evaluations(key: str) -> np.ndarray:
        """The teams' mean. A total is interpolated where no training row falls on that step."""
        points = ([(0, 0), *((r["step"], r[key]) for r in rows if key in r)] for rows in teams)
        return np.mean([np.interp(steps, *np.array(each, float).T) for each in points], 0)

    sent = at_evaluations("cross_team_bytes")
    if method.sides > config.num_teams:
        sent = steps * all_reduce_bytes(parameter_count(spec.models.configs[0]), method.sides)
    peers = len(exchange.peers_of(0, config.num_teams)) * exchange.runs_peers
    with_peers = np.maximum(0, steps - exchange.burnin_steps - exchange.steps_in_flight)
    work = (
        config.num_teams * config.data.train_batch_size * (steps + with_peers * peers * _PEER_COST)
    )
    pauses = at_evaluations("evaluation_seconds") + at_evaluations("snapshot_seconds")
    series = at_evaluations("eval_mlm_loss"), work, at_evaluations("elapsed_seconds") - pauses, sent
    loss, sequences, seconds, sent_so_far = (each.round(5).tolist() for each in series)
    loss = [_finite(value) for value in loss]
    return Run(config.seed, steps.tolist(), loss, sequences, seconds, sent_so_far, test_loss)


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None


@torch.no_grad()
def _predictions(run: Path, rows: Sequence[Rows]) -> Tensor:
    """The first team's best guess at each masked token."""
    model = _final(run).model().to(device := accelerator())
    return torch.cat([dense(model(Batch.pack(*r).to(device))["mlm"]).argmax(1) for r in rows])

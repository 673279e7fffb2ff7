"""What `--dry_run` estimates, against what small runs then do."""

import re
import resource
import shutil
from types import SimpleNamespace

import pytest
import torch
from harness import Ranks, flags, rows, snapshot

from codistill.cli import main
from codistill.cli.train import parse_train_config
from codistill.plan import forecast
from codistill.plan.sample import DataSample
from codistill.plan.timing import StepTimes, finishing_times
from codistill.spec.run import build_run_spec

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
SWAP = {"online_distillation": "weights", "distillation_steps": 2}
METHODS = {
    "weights and averaging": SWAP | {"diloco_steps": 4, "optimizer": "muon", "ema_decay": 0.9},
    "a ring of three": SWAP
    | {"online_distillation": "overlap", "num_teams": 3, "topology": "ring", "burnin_steps": 2},
    "streaming": {"diloco_steps": 2, "diloco_bits": 4, "diloco_fragments": 2},
    "slices": {"diloco_steps": 2, "diloco_bits": 4, "diloco_delay": 0}
    | {"num_teams": 3, "diloco_reduce_scatter": True},
    "logits": {"online_distillation": "logit", "burnin_steps": 1, "train_batch_size": 96},
    "top-k": {"online_distillation": "logit", "logit_payload": "topk", "train_batch_size": 96},
}


def sizes(text, heading):
    (line,) = re.findall(rf"(?m)^{heading} +(.*)", text)
    found = re.findall(r"([\d,.]+) ([KMG]iB|B)\b", line)
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in found]


@pytest.fixture
def dry_run(printed, base_options, run):
    return lambda **options: printed(
        "train", "--dry_run", *flags(**base_options | options, output_dir=run)
    )


def tensor_bytes(run):
    """A model this small has headers that matter, which the estimate leaves out."""
    saved = snapshot(run)
    parts = (saved.read(t, kind) for t in range(saved.num_teams) for kind in ("model", "state"))
    return sum(tensor.nbytes for part in parts for tensor in part.values())


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.first_case
def test_the_bytes_sent_and_saved(name, dry_run, train, run):
    options = METHODS[name]
    text = dry_run(**options)
    train(options.get("num_teams", 2), **options).succeeds()
    assert sizes(text, "link")[0] == pytest.approx(rows(run)[-1]["cross_team_bytes"], rel=0.05)
    assert sizes(text, "disk")[0] == pytest.approx(tensor_bytes(run), rel=0.1)


def test_a_resumed_job_counts_only_what_is_left(dry_run, train, run):
    train(2, **SWAP, steps_this_run=3).succeeds()
    text = dry_run(**SWAP)
    train(2, **SWAP).succeeds()
    sent = [row["cross_team_bytes"] for row in rows(run)]
    assert sizes(text, "link")[0] == pytest.approx(sent[-1] - sent[2], rel=0.01)


def train_and_print_growth(rank, words):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    main(["train", *words])
    print(f"grew {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before} KiB")


@pytest.mark.slow
def test_the_memory_that_a_job_adds_to_its_process(dry_run, base_options, run):
    """A forked process starts with other modules than a rank does, so only growth is compared."""
    sized = {"config_file": "mini", "train_batch_size": 96, "max_steps": 3}
    sized["num_steps_per_checkpoint"] = 1
    estimates = [sizes(dry_run(**options), "memory")[0] for options in ({}, sized)]
    measured = []
    for number, options in enumerate(({}, sized)):
        words = flags(**base_options | options, output_dir=run / str(number))
        measured += sizes(Ranks(1, train_and_print_growth, words).succeeds().output, "grew")
    assert estimates[1] - estimates[0] == pytest.approx(measured[1] - measured[0], rel=0.3)


def test_a_job_that_cannot_fit_is_told_the_least_accumulation_that_would(dry_run, monkeypatch):
    job = {"config_file": "base", "train_batch_size": 6000}
    monkeypatch.setattr(forecast, "capacity", lambda device: 12 << 30)
    text = dry_run(**job, link_mbps=100)
    assert "this machine has 12.0 GiB" in text and "not measured" in text
    enough = int(re.search(r"--gradient_accumulation_steps (\d+) would fit", text)[1])
    fewer = max(n for n in range(1, enough) if 6000 % n == 0)
    assert "warning" not in dry_run(**job, gradient_accumulation_steps=enough)
    assert "would fit" in dry_run(**job, gradient_accumulation_steps=fewer)
    assert "no --gradient_accumulation_steps is enough" in dry_run(**job, num_ranks=20)


def test_ranks_that_fit_one_at_a_time_but_not_together_are_refused(base_options, run, monkeypatch):
    monkeypatch.setattr(forecast, "capacity", lambda device: 4 << 30)
    monkeypatch.setattr(forecast.psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    options = base_options | {"config_file": "base", "optimizer": "adam", "num_teams": 4}
    cpu = torch.device("cpu")
    spec = build_run_spec(parse_train_config(flags(**options, output_dir=run)), 4, cpu)
    forecast.check_memory(spec, cpu, local_ranks=2)  # Each holds 1.3 GiB.
    with pytest.raises(ValueError, match=r"4 rank.* over 5\.\d GiB, but this machine has 4\.0"):
        forecast.check_memory(spec, cpu, local_ranks=4)


def test_a_disk_that_is_too_small_gets_a_warning(dry_run, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**18)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "warning" not in dry_run()
    text = dry_run(num_steps_per_checkpoint=1)
    assert "for the 4 held at once" in text and "has only 256 KiB free" in text


def timed_dry_run(rank, words):
    main(["train", "--dry_run", *words])


def test_a_link_speed_times_steps_and_ranks_the_methods(base_options, run, refused):
    words = flags(**base_options | SWAP | {"max_steps": 1000}, output_dir=run, link_mbps=0.01)
    text = Ranks(1, timed_dry_run, words, env=lambda rank: {}).succeeds().output
    ranking = re.findall(r"(?m)^ +[\d,.]+ (?:ms|s|min|h|days)  (.*)", text)
    assert (ranking[0], ranking[-1]) == (
        "--diloco_steps 2 --diloco_bits 2",
        "all-reduce, as one team",
    )
    assert "this job" in ranking and "on one rank here" in text and not run.exists()
    assert "only with --dry_run" in refused("train", *words)


def test_the_times_follow_from_the_steps_and_the_bytes(base_options, run):
    options = base_options | SWAP | {"max_steps": 100, "burnin_steps": 50, "distillation_steps": 10}
    spec = build_run_spec(
        parse_train_config(flags(**options, output_dir=run)), 2, torch.device("cpu")
    )
    size = sum(
        4 * w.numel() for w in spec.models.starting(spec.config, spec.resume, 0).parameters()
    )
    # On this link the weights take three seconds, or three steps.
    times = finishing_times(spec, DataSample.read(spec), StepTimes(1, 0.5), 8 * size / 3e6)
    assert times["all-reduce, as one team"] == pytest.approx(100 * (1 / 3 + 3))
    assert times["this job"] == pytest.approx(100 + 50 * 0.5 + 6 * 3)
    assert times["--online_distillation overlap"] == pytest.approx(100 + 45 * 0.5)
    assert times["--diloco_steps 10"] == pytest.approx(100 + 10 * 3)
    assert list(times.values()) == sorted(times.values())

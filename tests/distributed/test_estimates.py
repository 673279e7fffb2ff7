"""What `--dry_run` estimates, against what small runs then do."""

import json
import random
import re
import resource
import shutil
from types import SimpleNamespace

import pytest
import torch
from harness import Ranks, flags, rows, snapshot

from codistill.cli import main
from codistill.cli.train import parse_train_config
from codistill.job import text_sample
from codistill.metrics.peaks import read_gpus
from codistill.plan import footprint, forecast, timing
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


def accumulation(text):
    return int(re.search(r"as (\d+) × ", text)[1])


def test_a_given_accumulation_stands_and_is_told_what_would_fit(dry_run, monkeypatch):
    job = {"config_file": "base", "train_batch_size": 6000}
    monkeypatch.setattr(footprint, "capacity", lambda device: 12 << 30)
    text = dry_run(**job, gradient_accumulation_steps=1, link_mbps=100)
    assert accumulation(text) == 1 and "this machine has 12.0 GiB" in text
    assert "not measured" in text
    chosen = dry_run(**job)
    assert f"--gradient_accumulation_steps {accumulation(chosen)} would fit" in text
    assert "warning" not in chosen and "6,000 a team" in chosen
    assert "no --gradient_accumulation_steps is enough" in dry_run(**job, num_ranks=20)


def train_in_memory(rank, words, capacities):
    """Each sample seems to take 1 GiB, and half of what the first leaves may be used."""
    footprint.capacity = lambda device: capacities[rank] << 30
    footprint.Footprint._passes = lambda self, tokens: tokens / self.spec.data.max_length * 2**30
    main(["train", *words])


@pytest.mark.slow
def test_ranks_agree_on_a_micro_batch_and_a_resumed_run_keeps_it(base_options, train, tmp_path):
    def chosen(name, capacities, **options):
        words = flags(**base_options | options, eval_steps=2, output_dir=tmp_path / name)
        return accumulation(Ranks(2, train_in_memory, words, capacities).succeeds().output)

    assert chosen("auto", [999, 8], steps_this_run=3) == 2
    assert chosen("auto", [999, 999]) == 2
    assert chosen("given", [999, 999], gradient_accumulation_steps=2) == 2
    ours, theirs = (snapshot(tmp_path / name).read(0, "model") for name in ("auto", "given"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    ours, theirs = (
        {row["step"]: row["eval_mlm_loss"] for row in rows(run, key="eval_mlm_loss")}
        for run in (tmp_path / "auto", tmp_path / "given")
    )
    assert ours[6] == pytest.approx(theirs[6])
    assert chosen("moved", [999, 999], steps_this_run=3) == 1
    assert chosen("moved", [4, 4]) == 3


@pytest.mark.parametrize(
    ("text", "count", "name"),
    [
        *((text, 16, "H100") for text in ("16xH100", "16 x h100", "h100:16", "16 H100 SXM 80GB")),
        *((text, 8, "A100-40GB") for text in ("8×A100-40GB", "8XA100 40 GiB", "a100_40g x 8")),
        ("4*H100-PCIe", 4, "H100-PCIe"),
        ("8xMI300X", 8, "MI300X"),
        ("NVIDIA A100-SXM4-80GB", None, "A100"),
    ],
)
def test_the_spellings_of_gpus(text, count, name):
    found, card = read_gpus(text)
    assert (found, card.name) == (count, name)


def test_gpus_that_cannot_be_planned_for_are_refused(refused, base_options, run):
    words = "train", *flags(**base_options, output_dir=run)
    for text in ("8xV100", "8", "0xH100", "8xH100-40GB", ""):
        assert "A100-40GB (39 GiB), A100" in refused(*words, "--dry_run", f"--gpus={text}")
    assert "only with --dry_run" in refused(*words, "--gpus=8xH100")
    assert "makes 8 ranks" in refused(*words, "--dry_run", "--gpus=8xH100", "--num_ranks=4")


def test_a_plan_for_gpus_that_are_not_here(dry_run, run):
    job = {"config_file": "base", "train_batch_size": 1 << 17, "max_steps": 9999}
    job["precision"] = "auto"
    large, small = (dry_run(**job, gpus=gpus) for gpus in ("16xH100", "16xA100-40GB"))
    assert "1 × 16 rank(s), on H100 in bf16, compiled" in large and not run.exists()
    assert accumulation(small) > accumulation(large) > 1 and "warning" not in large + small
    assert 79 / 3 < sizes(large, "memory")[0] / 2**30 < 79
    assert "is an assumption" in large and "(measured)" not in large
    fast, slow = (float(re.search(r"([\d.]+) hours", text)[1]) for text in (large, small))
    assert slow / fast == pytest.approx(989 / 312, rel=0.01)
    assert "all-reduce, as one team" in dry_run(**job, gpus="16xH100", link_mbps=100)


def test_the_planned_step_follows_from_the_parameters_and_the_tokens(base_options, run):
    options = base_options | {"config_file": "base", "gpus": "4xH100", "dry_run": True}
    config = parse_train_config(flags(**options, output_dir=run))
    spec = build_run_spec(config, 4, torch.device("meta"))
    step = timing.calculate_steps(spec, DataSample.read(spec), config.card)
    flops = 6 * 85e6 * 12 * spec.data.tokens_per_sample  # The last layer does less than this.
    assert 0.85 < step.alone * 4 * 989e12 * timing.assumed_mfu(spec, 768) / flops < 1.05


@pytest.mark.slow
def test_a_sample_of_the_text_gives_the_size_of_the_whole(dry_run, assets, tmp_path, monkeypatch):
    words = (assets / "text.txt").read_text().split()
    with (tmp_path / "large.jsonl").open("w") as file:
        for seed in range(4000):
            body = " ".join(random.Random(seed).choices(words, k=100))
            print(json.dumps({"body": body, "other": "x" * 500}), file=file)
    job = {"input_file": None, "text": file.name, "text_key": "body", "config_file": "modern-tiny"}
    whole = dry_run(**job)
    monkeypatch.setattr(text_sample, "SAMPLE_BYTES", 1 << 18)
    sampled = dry_run(**job)
    assert "from a sample" in sampled and "from a sample" not in whole
    real, estimate, tokenised = (
        int(re.search(rf"([\d,]+) {unit}", text)[1].replace(",", ""))
        for text, unit in ((whole, "tokens in"), (sampled, "tokens in"), (sampled, "training"))
    )
    assert estimate == pytest.approx(real, rel=0.05) and tokenised < real / 4


def test_ranks_that_fit_one_at_a_time_but_not_together_are_refused(base_options, run, monkeypatch):
    monkeypatch.setattr(footprint, "capacity", lambda device: 4 << 30)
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

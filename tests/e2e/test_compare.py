"""`compare` and `report`."""

import base64
import dataclasses
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from harness import ROOT, flags, rows, snapshot, start_training, until, weights
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from codistill.cli import main
from codistill.cli.compare import read_variants
from codistill.cli.settings import resolve_settings
from codistill.cli.train import parse_train_config
from codistill.experiments.methods import choose_methods
from codistill.experiments.results import Comparison, Outcome, Run
from codistill.experiments.runs import hidden_share
from codistill.metrics.timers import PARTS

ODD = '_<img src=x onerror="a()"> $x^$ ../北京|'
RECIPE = f"""
online_distillation = "overlap"
swap_delay = 1
burnin_steps = 2
distillation_steps = 2
eval_steps = 3

[compare.diloco]
learning_rate = 0.01

[compare.'{ODD}']
method = "topk"
distillation_weight = 2
"""


@pytest.fixture
def recipe(tmp_path, base_options):
    (tmp_path / "r.toml").write_text(RECIPE, "utf-8")
    return [*flags(**base_options, output_dir=tmp_path / "out"), f"--recipe={tmp_path / 'r.toml'}"]


def test_each_method_gets_its_ranks_batch_and_exchange(recipe):
    config = resolve_settings(recipe, None, print, keep_idle=True)
    methods = choose_methods(config, read_variants(config.recipe), (), ranks=6)
    keys = "num_ranks num_teams train_batch_size online_distillation diloco_steps learning_rate"
    assert {m.name: [m.config.as_json()[key] for key in keys.split()] for m in methods} == {
        "alone": [3, 1, 12, "none", 0, 0.02],
        "all-reduce": [6, 1, 24, "none", 0, 0.02],
        "diloco": [6, 2, 12, "none", 2, 0.01],
        "overlap": [6, 2, 12, "overlap", 0, 0.02],
        ODD: [6, 2, 12, "logit", 0, 0.02],
    }
    assert (methods[-1].config.distill.payload, methods[-1].config.distill.weight) == (
        "topk",
        2,
    )


@pytest.mark.parametrize(
    ("line", "share"),
    [
        ("", 1),
        ("--online_distillation=logit", 1),
        ("--online_distillation=weights", 0),
        ("--online_distillation=overlap --distillation_steps=8 --swap_delay=2", 0.25),
        ("--diloco_steps=8", 0),
        ("--recipe=slow-link", 1),
        ("--diloco_steps=8 --diloco_bits=2 --diloco_fragments=2 --diloco_delay=1", 0.25),
    ],
)
def test_traffic_hides_behind_the_steps_during_which_it_travels(base_options, run, line, share):
    config = parse_train_config([*flags(**base_options, output_dir=run), *line.split()])
    assert hidden_share(config) == share


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ("--methods allreduce", "unknown method allreduce; did you mean all-reduce?"),
        ("--phase2", "--phase2 cannot be compared"),
        ("--num_ranks 3", "3 rank(s) do not divide into 2 teams"),
        ("--test_file nowhere", "nowhere does not exist"),
        ("--max_step 3", "did you mean --max_steps?"),
    ],
)
def test_refusals_come_before_any_run(recipe, refused, tmp_path, more, phrase):
    assert phrase in refused("compare", *recipe, *more.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_comparison_is_stopped_continued_and_drawn(recipe, tmp_path, assets, printed):
    out, chosen = tmp_path / "out", ["--methods", "all-reduce", "overlap", "--seeds", "1", "2"]
    command = ["compare", *recipe, *chosen, f"--test_file={assets / 'phase2'}"]
    job = subprocess.Popen([sys.executable, "-m", "codistill", *command])
    until((out / "runs" / "overlap.1" / "run.json").exists)
    job.terminate()
    assert job.wait() != 0
    first = (out / "runs" / "all-reduce.1" / "metrics.0.jsonl").read_bytes()
    again = subprocess.run([sys.executable, "-m", "codistill", *command], capture_output=True)
    assert again.returncode == 0 and b"run 1 of" not in again.stdout and b"run 4 of" in again.stdout
    assert (out / "runs" / "all-reduce.1" / "metrics.0.jsonl").read_bytes() == first

    together, apart = json.loads((out / "comparison.json").read_text())["methods"].values()
    size = sum(weight.nbytes for weight in weights(out / "runs" / "overlap.2").values())
    assert together["runs"][1]["bytes"] == [3 * size, 6 * size]
    assert together["runs"][1]["sequences"] == [72, 144]
    run, folder = apart["runs"][1], out / "runs" / "overlap.2"
    assert run["sequences"] == [72, 144 + 24] and snapshot(folder).position.seed == 2
    assert run["bytes"][-1] == rows(folder)[-1]["cross_team_bytes"]
    logged = [rows(folder, team, "eval_mlm_loss")[-1]["eval_mlm_loss"] for team in (0, 1)]
    assert run["loss"][-1] == pytest.approx(sum(logged) / 2, abs=1e-5)
    tested = [
        printed("evaluate", folder, f"--team={n}", "--step=6", "--input_file", assets / "phase2")
        for n in "01"
    ]
    expected = sum(json.loads(text)["eval_mlm_loss"] for text in tested) / 2
    assert run["test_loss"] == pytest.approx(expected) and 0 < apart["disagreement"] <= 1

    printed("report", out)
    assert {path.name for path in (out / "report").iterdir()} == {
        "index.html",
        "loss.png",
        "link.png",
    }


def outcome(hidden, *losses):
    totals = [10, 20], [100, 200], [4, 8], [1e6, 2e6]
    runs = [Run(n, totals[0], loss, *totals[1:], None) for n, loss in enumerate(losses)]
    return Outcome([], hidden, runs)


def test_the_time_to_a_loss_on_a_link(tmp_path):
    """Each interval computes for 4 seconds, and its bytes need 8."""
    outcomes = {
        "all-reduce": outcome(1, [5, 3.5], [5, 2.5]),
        "blocking": outcome(0, [4, 2]),
        "half hidden": outcome(0.5, [3, 1]),
        "worse": outcome(0, [5, 4]),
        "broken": outcome(0, [5, None]),
    }
    headings, *table = Comparison(tmp_path, 1, None, outcomes).table()
    assert headings[-1] == "Seconds to 3.000 at 1 Mbit/s (calculated)"
    assert [[row[2], *row[-2:]] for row in table] == [
        ["3.000 ± 0.707", "20", "16"],
        ["2.000", "15", "18"],
        ["1.000", "10", "10"],
        ["4.000", "not reached", "not reached"],
        ["diverged", "not reached", "not reached"],
    ]


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.drawn = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            self.drawn += base64.b64decode(
                source.removeprefix("data:image/svg+xml;base64,")
            ).decode()

    def handle_data(self, data):
        self.text.append(data)


def test_names_stay_text(tmp_path, printed):
    (folder := tmp_path / "<script>a()<script>").mkdir()
    Comparison(folder, 1, None, {ODD: outcome(0, [4, 2]), "broken": outcome(0, [5, None])}).save()
    printed("report", folder, "--output_dir", tmp_path / "page", "--link_mbps=7")
    page = Parsed(tmp_path / "page" / "index.html")
    assert {ODD, folder.name, "On a link of 7 Mbit/s"} <= set(
        page.text
    ) and "script" not in page.tags
    assert "_&lt;img src=x" in page.drawn and "$x^$" in page.drawn


@pytest.mark.slow
def test_a_runs_report(run, base_options, assets, tmp_path, printed, refused):
    options = base_options | {"online_distillation": "original", "output_dir": run, "eval_steps": 3}
    start_training(2, **options, burnin_steps=2).succeeds()
    second = {"input_file": assets / "phase2", "phase2": True, "burnin_steps": 8}
    start_training(2, **options | second).succeeds()
    last = rows(run)[-1]
    parts = [value for key, value in last.items() if key.endswith("_seconds")]
    assert min(parts) >= 0 and last["peer_seconds"] > 0 and sum(parts) < 2 * last["elapsed_seconds"]

    with (run / "metrics.1.jsonl").open("a") as file:
        file.write('{"step": 13, "pha')
    for _ in range(2):
        printed("report", run, "--output_dir", tmp_path / "page")
    page = Parsed(tmp_path / "page" / "index.html")
    assert f"{rows(run, 0, 'eval_mlm_loss')[-1]['eval_mlm_loss']:.3f}" in page.text
    labels = set(re.findall(r">([^<>]+)</text>", page.drawn))
    assert {"team 1", "ensemble", "burn-in", "phase 2", "KL between teams"} <= labels
    for name in ("losses", "teams", "speed", "time"):
        assert Image.open(tmp_path / "page" / f"{name}.png").width == 1100

    (tmp_path / "index.html").write_text("theirs")
    assert "is not a report's" in refused("report", run, "--output_dir", tmp_path)
    shutil.rmtree(run)
    assert "does not exist" in refused("report", run)


@pytest.mark.slow
def test_a_long_runs_page_stays_small_and_ignores_backups(tmp_path, printed):
    noise = np.random.default_rng(0).random(100_000).tolist()
    with (tmp_path / "metrics.0.jsonl").open("w") as file:
        for step, value in enumerate(noise, 1):
            row = dict.fromkeys(("loss", "mlm_loss", "nsp_loss", "tokens_per_second"), value)
            row |= {f"{part}_seconds": step + value for part in PARTS}
            print(json.dumps(row | {"step": step, "elapsed_seconds": 9 * step}), file=file)
    (tmp_path / "metrics.0.old.jsonl").write_text('{"step": 1, "loss": 7, "mlm_loss": 7}')
    printed("report", tmp_path)
    assert (page := tmp_path / "report" / "index.html").stat().st_size < 2e6
    assert {"100,000", f"{noise[-1]:.3f}"} <= set(Parsed(page).text)


def test_a_logarithmic_axis_has_plain_labels(monkeypatch, tmp_path):
    labels, save = [], Figure.savefig

    def spy(figure, *arguments, **options):
        save(figure, *arguments, **options)
        labels.extend(text.get_text() for text in figure.findobj(Text))

    monkeypatch.setattr(Figure, "savefig", spy)
    published = ROOT / "benchmarks" / "scarce"
    main(["report", str(published), f"--output_dir={tmp_path}"])
    assert "100M" in labels
    assert not [label for label in labels if "mathdefault" in label]


def test_the_scarce_recipe_is_the_published_winner():
    record = Comparison.open(ROOT / "benchmarks" / "scarce" / "comparison.json")
    words = ["--input_file=a", "--output_dir=b", *record.outcomes["original"].flags]
    tenths = ["--burnin_steps=200", "--distillation_steps=200", "--distillation_loss=forward_kl"]
    shipped = parse_train_config([*words[:2], "--recipe=scarce", *tenths])
    measured = parse_train_config(words)
    assert shipped.distill == dataclasses.replace(measured.distill, num_teams=None)

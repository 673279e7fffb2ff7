"""The commands, as a user runs them."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
import reference
import torch
import transformers
from harness import ROOT, assert_identical, flags, flat, rows, start_training, weights
from safetensors.torch import load_file, save_file

from codistill.checkpoint.loading import open_model
from codistill.cli import main
from codistill.cli.train import parse_train_config
from codistill.data.shards.reader import find_shards
from codistill.eval.held_out import held_out_rows
from codistill.losses import dense
from codistill.metrics.timers import PARTS
from codistill.models.batch import Batch
from codistill.models.config import limits_of

SWAP = {"online_distillation": "original", "burnin_steps": 2, "distillation_steps": 3}


@pytest.fixture(scope="module", params=["classic", "modern", "classic-untied", "modern-untied"])
def finished(request, tmp_path_factory, base_options, assets):
    kind, _, untied = request.param.partition("-")
    run = tmp_path_factory.mktemp(request.param)
    options = base_options | SWAP | {"config_file": assets / f"{kind}.json", "output_dir": run}
    start_training(2, **options, eval_steps=4, disable_weight_tying=bool(untied)).succeeds()
    return run


def test_metrics_have_the_promised_keys(finished):
    nsp = "classic" in finished.name
    common = {"step", "phase", "team", "format"}
    training = common | {"loss", "mlm_loss", "distillation_loss", "learning_rate", "skipped_steps"}
    training |= {
        "tokens_per_second",
        "elapsed_seconds",
        "cross_team_bytes",
        "grad_norm",
        "tokens_seen",
    }
    training |= {f"{part}_seconds" for part in PARTS}
    evaluation = common | {"eval_mlm_loss", "eval_mlm_accuracy"}
    evaluation |= {"eval_agreement", "eval_divergence", "eval_ensemble_loss"}
    for team in (0, 1):
        steps, checks = rows(finished, team), rows(finished, team, "eval_mlm_loss")
        assert [(row["step"], row["team"]) for row in steps] == [(n, team) for n in range(1, 7)]
        assert [row["step"] for row in checks] == [4, 6]
        assert set(steps[0]) == training | ({"nsp_loss"} if nsp else set())
        assert set(checks[0]) == evaluation | ({"eval_nsp_accuracy"} if nsp else set())
        assert [row["distillation_loss"] > 0 for row in steps] == [False] * 2 + [True] * 4
        size = sum(weight.nbytes for weight in weights(finished).values())
        assert [row["cross_team_bytes"] / size for row in steps] == [0, 1, 1, 1, 2, 2]


def test_an_export_loads_in_transformers_and_predicts_the_same(finished, tmp_path, assets, printed):
    printed("export", finished, "--team", 1, "--output_dir", tmp_path / "model")
    assert len({path.stat().st_mode for path in (tmp_path / "model").iterdir()}) == 1
    ours = open_model(str(finished), team=1).model()
    kind = getattr(transformers, ours.config.architecture)
    theirs, report = kind.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    _, report = transformers.AutoModelForMaskedLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not report["missing_keys"]
    row = next(
        held_out_rows(find_shards(str(assets / "phase1")).test, limits_of(ours.config), 1, 1)
    )
    expected = reference.predict(theirs, row)[0][0]
    torch.testing.assert_close(dense(ours(Batch.pack(*row))["mlm"]), expected.detach())

    sentence = "Ban [MASK] tumble."
    best = transformers.pipeline("fill-mask", model=str(tmp_path / "model"))(sentence)[0]
    shown = printed("fill-mask", tmp_path / "model", sentence)
    assert f"-> {open_model(str(finished)).vocabulary.tokens[best['token']]} " in shown


@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering"])
def test_an_export_fine_tunes_with_only_the_new_head_missing(finished, tmp_path, printed, task):
    printed("export", finished, "--output_dir", tmp_path)
    torch.manual_seed(0)
    kind = getattr(transformers, f"AutoModelFor{task}")
    model, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert {name.split(".")[0] for name in report["missing_keys"]} in (
        {"classifier"},
        {"qa_outputs"},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = tokenizer(["Ban?", "Tumble dor?"], ["Sun kin."] * 2, padding=True, return_tensors="pt")
    answers = ["labels"] if "Class" in task else ["start_positions", "end_positions"]
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(30):
        losses.append(model(**batch, **dict.fromkeys(answers, torch.arange(2))).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 4


def test_evaluate_agrees_with_the_run_and_with_transformers(finished, assets, printed):
    data = assets / "phase1"
    result = json.loads(printed("evaluate", finished, "--input_file", data, "--team", 1))
    logged = rows(finished, 1, "eval_mlm_loss")[-1]
    assert result == pytest.approx({k: v for k, v in logged.items() if "mlm" in k or "nsp" in k})
    saved = open_model(str(finished), team=1)
    everything = next(held_out_rows(find_shards(str(data)).test, limits_of(saved.config), 999, 999))
    model = reference.transformers_model(saved.config, saved.weights)
    logits, labels = reference.predict(model, everything)[0]
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert result["eval_mlm_loss"] == pytest.approx(loss, rel=1e-5)
    assert result["eval_mlm_accuracy"] == pytest.approx(
        (logits.argmax(1) == labels).double().mean()
    )


@pytest.mark.first_case
def test_training_starts_from_a_hugging_face_folder_or_a_run(finished, train, tmp_path):
    main(["export", str(finished), "--team=0", "--output_dir", str(tmp_path / "model")])
    still = {"config_file": None, "learning_rate": 0, "max_steps": 1, "num_teams": 2}
    train(2, init_checkpoint=tmp_path / "model", output_dir=tmp_path / "a", **still).succeeds()
    train(2, init_checkpoint=finished, output_dir=tmp_path / "b", **still).succeeds()
    assert_identical(weights(tmp_path / "a", 1), weights(finished, 0))
    assert_identical(weights(tmp_path / "b", 1), weights(finished, 1))


def test_missing_weights_are_reported_and_wrong_ones_refused(
    tmp_path, base_options, assets, printed, refused
):
    config = transformers.BertConfig(
        vocab_size=101, **json.loads((assets / "exact.json").read_text())
    )
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "model")
    options = base_options | {"init_checkpoint": tmp_path / "model", "output_dir": tmp_path / "run"}
    command = ["train", "--dry_run", *flags(**options)]
    assert "lacks pooler.weight, pooler.bias, nsp.weight, nsp.bias" in printed(*command)
    result = printed("evaluate", tmp_path / "model", "--input_file", assets / "phase1")
    assert set(json.loads(result)) == {"eval_mlm_loss", "eval_mlm_accuracy"}
    assert "does not fit the config" in refused(*command, "--config_file", "tiny")
    tensors = load_file(path := tmp_path / "model" / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "layer.1.output" not in k}, path)
    assert "it lacks layers.1.down.weight" in refused(*command)


def test_an_export_overwrites_nothing_and_names_a_wrong_team(finished, tmp_path, refused):
    (tmp_path / "config.json").write_text("theirs")
    assert "is not empty" in refused("export", finished, "--output_dir", tmp_path)
    assert "has teams 0 to 1" in refused("export", finished, "--team", 2, "--output_dir", tmp_path)
    assert (tmp_path / "config.json").read_text() == "theirs"


def test_a_dry_run_describes_a_large_job_and_writes_nothing(assets, run, printed):
    files = flags(input_file=assets / "phase1", output_dir=run)
    text = printed("train", "--recipe", "pretrain", "--dry_run", "--gpus=64xH100", *files)
    for phrase in ("2 × 32 rank(s)", "131,072 sequences", "on H100 in bf16", "7,038 steps of lamb"):
        assert phrase in text
    assert f"2 in {assets / 'phase1'}" in text and "fresh for each team" in text
    assert not run.exists()


@pytest.mark.parametrize(("cooldown", "flat"), [(30, "flat until step 70, "), (95, ""), (None, "")])
def test_the_summary_says_when_the_rate_starts_to_fall(base_options, run, printed, cooldown, flat):
    options = base_options | {"max_steps": 100, "warmup_proportion": 0.1, "output_dir": run}
    if cooldown:
        options |= {"lr_schedule": "wsd", "cooldown_steps": cooldown}
    assert f"over 10, {flat}then decay" in printed("train", "--dry_run", *flags(**options))


def test_an_ascii_terminal_stops_nothing(base_options, run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["train", "--dry_run", *flags(**base_options, output_dir=run)])
    assert b"12 sequences" in screen.detach().getvalue()


def test_the_command_line_overrides_a_recipe_and_phase2_its_top_level(tmp_path):
    recipe = "max_steps = 1e3\nseed = 5\ndynamic_masking = true\n[phase2]\nmax_steps = 7\n"
    (tmp_path / "r.toml").write_text(recipe.replace("\n", "\r\n"), "utf-8-sig")
    argv = ["--seed=6", "--input_file=a", "--output_dir=b", "--recipe", str(tmp_path / "r.toml")]
    first, second = (
        flat(parse_train_config(argv)),
        flat(parse_train_config([*argv, "--phase2", "--no_dynamic_masking"])),
    )
    assert (first.max_steps, first.seed, first.dynamic_masking) == (1000, 6, True)
    assert (second.max_steps, second.seed, second.dynamic_masking) == (7, 6, False)


ADDED_TO_A_MODELS = "continue", "fast", "plentiful", "scarce", "slow-link"


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "bert").glob("*.toml")), ids=lambda path: path.stem
)
def test_the_shipped_recipes_are_valid(recipe):
    names = ["corpus"] * (recipe.stem in ADDED_TO_A_MODELS) + [recipe.stem]
    options = parse_train_config(
        ["--input_file=a", "--output_dir=b", *(f"--recipe={n}" for n in names)]
    )
    assert options.init.config_file.is_file() and options.num_teams == 1 + (
        recipe.stem not in ("demo", "distil")
    )


@pytest.mark.slow
def test_without_torchrun_it_starts_the_teams_and_shows_a_bar_on_a_terminal(base_options, run):
    command = [sys.executable, ROOT / "run_pretraining.py", f"--output_dir={run}"]
    command.append("--report_to=tensorboard")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    job = subprocess.Popen([*command, *flags(**base_options | SWAP)], stdout=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    assert job.wait() == 0
    assert b"phase 1: 100%" in shown and b"team 1  step 6/6" in shown

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard" / "team.1")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows(run, 1)])


@pytest.mark.slow
def test_the_quick_start_job_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    )

    def call(*command, **env):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    call(sys.executable, "-m", "build", "--no-isolation", source)
    (wheel,) = (source / "dist").glob("*.whl")
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target=site", wheel)
    shutil.rmtree(source)
    site = tmp_path / "site"
    path = os.pathsep.join([str(site / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {"PYTHONPATH": str(site), "PATH": path, "LENGTH1": "32", "LENGTH2": "64"}
    assert str(site) in call("python", "-c", "import codistill; print(codistill.__file__)", **env)

    call("codistill", "sample-text", "text.txt", **env)
    call(ROOT / "data" / "both_phases.sh", "data", "text.txt", "--recipe=demo", **env)
    short = "--recipe=fast", "--recipe=slow-link", "--recipe=demo", "--max_steps=4"
    call(ROOT / "launch" / "pretrain.sh", "data", "run", *short, **env)
    call("codistill", "export", "run", "--output_dir=model", **env)
    assert "(it was: " in call("codistill", "fill-mask", "model", "--input_file=data/phase1", **env)
    assert [(row["step"], row["phase"]) for row in rows(tmp_path / "run", 1)] == [(4, 1), (8, 2)]


def test_progress_lines_leave_out_what_the_run_does_not_use(train, run, assets):
    output = train(config_file=assets / "modern.json", max_grad_norm=0).succeeds().output
    line, row = next(x for x in output.splitlines() if x.startswith("step 6/6")), rows(run)[-1]
    shown = f"loss {row['loss']:.3f}  grad norm {row['grad_norm']:.2f}  lr "
    assert line.startswith(f"step 6/6  {shown}") and f"  {row['tokens_seen']:,} tokens  " in line
    assert line.endswith(" GiB") and 0 < row["tokens_seen"] <= 6 * 12 * 24

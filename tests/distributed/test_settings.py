"""Settings in layers: who wins, what a stored run keeps, and what is named as idle."""

import json
import re
import shutil
import tomllib

import pytest
from conftest import documents, prepare, write_documents
from harness import assert_same_run, flags, main, snapshot

from codistill.cli.train import parse_train_config
from codistill.config import TrainConfig
from codistill.options import presets
from codistill.options.fields import offered


@pytest.fixture
def settings(assets, run, capsys):
    """What `--print_config` shows: the values, with `origins` and `notices` as attributes."""

    class Shown(dict):
        pass

    def shown(*words, **options):
        usual = {"input_file": assets / "phase1", "config_file": assets / "modern.json"}
        given = flags(**usual | {"output_dir": run} | options)
        capsys.readouterr()
        main(["train", "--print_config", *given, *map(str, words)])
        text, notices = capsys.readouterr()
        result = Shown(tomllib.loads(text))
        result.origins = dict(re.findall(r"(?m)^(\w+) = .*?  # ([^;\n]*)", text))
        result.text, result.notices = text, notices
        return result

    return shown


def recipe(folder, text):
    (folder / "mine.toml").write_text(text)
    return folder / "mine.toml"


def test_every_value_is_shown_with_its_origin_and_serves_as_a_recipe(settings, tmp_path, run):
    mine = recipe(tmp_path, "beta1 = 0.7\nbeta2 = 0.9")
    shown = settings("--recipe=slow-link", "--recipe", mine, beta2=0.95, num_teams=3)
    assert set(re.findall(r"(?m)^(?:# )?(\w+) (?:=|is not set)", shown.text)) == {
        *offered(TrainConfig)
    }
    expected = {
        "weight_decay_rate": (0.05, "the default"),
        "diloco_steps": (32, "recipe slow-link"),
        "beta1": (0.7, str(mine)),
        "beta2": (0.95, "the command line"),
    }
    assert {name: (shown[name], shown.origins[name]) for name in expected} == expected
    assert "width" in shown.origins["learning_rate"] and not shown.notices and not run.exists()
    again = settings(recipe=recipe(tmp_path, shown.text))
    assert again == shown and not again.notices


@pytest.mark.slow
def test_the_defaults_are_the_presets(settings, train, run, tmp_path):
    assert settings() == settings(recipe="fast")
    assert settings(learning_rate=1e-3) == settings() | {"learning_rate": 1e-3}
    train(output_dir=tmp_path / "start").succeeds()
    trained = {"init_checkpoint": tmp_path / "start", "config_file": None}
    shown = settings(**trained)
    assert shown == settings(**trained, recipe="continue")
    assert (shown["optimizer"], shown["learning_rate"], shown["epochs"]) == ("adam", 5e-5, 3)
    assert settings(**trained, recipe="fast")["learning_rate"] == 5e-5


@pytest.mark.parametrize("dialect", ["pfnet", "nvidia"])
def test_only_an_older_trainers_command_keeps_its_defaults(settings, dialect):
    shown = settings(dialect=dialect)
    names = "learning_rate max_steps lr_schedule beta2 dynamic_masking extra_masking eval_steps"
    assert [shown[name] for name in names.split()] == [5e-5, 1000, "polynomial", 0.999, False, 0, 0]
    assert shown.origins["learning_rate"] == f"the {dialect} dialect" and not shown.notices
    assert settings(dialect=dialect, lr_step_offset=7)["lr_step_offset"] == 7


def test_the_length_suits_the_text_and_the_model(settings, assets, tmp_path):
    def tokens_seen(count):
        text = write_documents(tmp_path / f"{count}.txt", documents(count))
        shown = settings(text=text, input_file=None)
        prepared = int(re.search(r"([\d,]+) training tokens", shown.notices)[1].replace(",", ""))
        return shown["max_steps"] * shown["train_batch_size"] * 46, prepared

    seen, prepared = tokens_seen(100)
    assert seen / prepared == pytest.approx(20, rel=0.05)
    seen, prepared = tokens_seen(8000)  # The model is too small for so many epochs of this.
    assert 1 < seen / prepared < 5


def test_teams_get_the_settings_that_won(settings):
    shown = settings(online_distillation="weights", max_steps=2000)
    names = "burnin_steps", "distillation_steps", "distillation_loss", "distillation_weight"
    assert [shown[name] for name in names] == [200, 200, "cross_entropy", 3]
    assert settings(online_distillation="logit", epochs=1)["distillation_weight"] == 0.3
    assert settings(diloco_steps=10)["diloco_momentum"] == "auto"


@pytest.mark.parametrize(
    "line",
    [
        "--recipe=fast --optimizer=adam",
        "--recipe=fast --optimizer=lamb --lr_schedule=polynomial",
        "--recipe=fast --no_dynamic_masking",
        "--recipe=slow-link --diloco_steps=0",
        "--recipe=slow-link --diloco_steps=4",
        "--recipe=plentiful --online_distillation=logit",
        "--recipe=scarce --num_teams=1",
        "--lr_decay_steps=50",
        "--num_ranks=3",
    ],
)
def test_nothing_is_refused_over_a_value_that_the_user_never_gave(settings, line):
    assert not settings(*line.split()).notices


def test_a_refusal_says_where_a_value_is_from(refused, base_options, run, tmp_path):
    options = base_options | {"recipe": recipe(tmp_path, "gradient_accumulation_steps = 5")}
    message = refused("train", "--dry_run", *flags(**options, output_dir=run))
    assert f"--gradient_accumulation_steps is from {tmp_path / 'mine.toml'}" in message


IDLE = """
    --distillation_weight=2 --burnin_steps=5 --diloco_lr=1 --diloco_momentum=0.5 --topology=ring
    --distillation_steps=50 --distillation_loss=forward_kl --distillation_temperature=2
    --text_key=body --encoding=cp1251 --encoding_errors=replace --max_seq_length=16 --tf32 --fsdp
    --masked_lm_prob=0.3 --init_loss_scale=8 --phase1_end_step=5 --tensor_parallel=all
    --init_moments --shard_cache_gb=1 --input_weights=2 --restart_bias_correction --deterministic
    --embedding_lr_scale=0.5,--optimizer=adam --warmup_proportion=0.1,--warmup_steps=3
    --cooldown_proportion=0.1,--cooldown_steps=3 --max_steps=9,--epochs=1
    --keep_n_most_recent_checkpoints=2,--skip_checkpoint
"""


@pytest.mark.parametrize("line", IDLE.split())
def test_an_idle_flag_is_named_with_the_reason(settings, line):
    assert (
        f"{re.match('[-a-z_0-9]+', line)[0]}: no effect, since"
        in settings(*line.split(",")).notices
    )


def test_an_idle_value_in_a_recipe_is_named_too(settings, tmp_path):
    mine = recipe(tmp_path, "swap_delay = 3")
    assert f"swap_delay in {mine}: no effect" in settings(recipe=mine).notices


@pytest.mark.slow
def test_phase2_in_a_recipe_is_as_the_flag(settings, train, assets, tmp_path):
    train(config_file=assets / "modern.json", max_steps=20).succeeds()
    mine = recipe(tmp_path, "beta1 = 0.5\n[phase2]\nbeta1 = 0.6")
    flagged = settings(recipe=mine, phase2=True)
    (tmp_path / "second.toml").write_text("phase2 = true")
    assert settings("--recipe", tmp_path / "second.toml", recipe=mine) == flagged
    names = "beta1", "optimizer", "learning_rate", "max_steps", "extra_masking"
    assert [flagged[name] for name in names] == [0.6, "lamb", 0.005, 2, 0]


def test_a_stored_run_needs_none_of_its_settings_again(train, base_options, run, tmp_path):
    options = {"online_distillation": "overlap", "burnin_steps": 1, "distillation_steps": 2}
    train(2, **options, output_dir=tmp_path / "whole").succeeds()
    train(2, **options, steps_this_run=3).succeeds()
    train(2, **dict.fromkeys(base_options.keys() - {"input_file", "num_workers"})).succeeds()
    assert_same_run(run, tmp_path / "whole")


def test_a_preset_may_change_under_a_run_that_names_it(settings, train, run, tmp_path, monkeypatch):
    train(recipe="fast", steps_this_run=2).succeeds()
    copy = shutil.copytree(presets.folder(), tmp_path / "presets")
    monkeypatch.setattr(presets, "folder", lambda: copy)
    (copy / "fast.toml").write_text("beta1 = 0.5\nepochs = 9")
    shown = settings(recipe="fast", config_file=None)
    assert (shown["beta1"], shown["max_steps"]) == (snapshot(run).settings["beta1"], 6)
    assert shown.origins["beta1"] == "the stored run" and "--beta1 0.8" in shown.notices
    (copy / "other.toml").write_text("beta1 = 0.5")
    assert settings(recipe="other", config_file=None, allow_changes="beta1")["beta1"] == 0.5


def test_fresh_masks_cover_whole_words_if_the_stored_ones_did(settings, assets, tmp_path):
    how = {"vocab_size": 60, "shard_format": "pairs", "whole_word_masking": True}
    whole = prepare(assets / "text.txt", output_dir=tmp_path / "whole", max_seq_length=48, **how)
    assert settings(input_file=whole)["whole_word_masking"] and not settings()["whole_word_masking"]


@pytest.mark.parametrize(
    ("word", "phrase"),
    [
        ("--output_dir=~nosuchuser/run", "unknown user"),
        ("--output_dir=", "--output_dir: must not be empty"),
        ("--max_steps=100000000000000000", "at most"),
        ("--max_tokens=9000000000000000000", "a run may have"),
        ("--recipe=s3://KEY:hush@bucket/r.toml", "--recipe: must not hold a password"),
        ("--dialect=s3://KEY:hush@bucket", "must not hold a password"),
        ("--tokenizer=s3://KEY:hush/more@bucket", "must not hold a password"),
        ("s3://KEY:hush@bucket/run", "must not hold a password"),
    ],
)
def test_odd_words_get_one_line_and_no_secret(base_options, run, capsys, word, phrase):
    with pytest.raises(SystemExit):
        main(["train", *flags(**base_options, output_dir=run), "--dry_run", word])
    printed = capsys.readouterr().err
    assert phrase in printed.splitlines()[-1] and "hush" not in printed


@pytest.mark.parametrize(("name", "value"), [("apex", True), ("peer_precision", "int8")])
def test_only_the_run_that_began_with_a_removed_flag_takes_it(name, value, base_options, run):
    words, notices = flags(**base_options, **{name: value}, output_dir=run), []
    with pytest.raises(ValueError, match=f"--{name} has been removed; "):
        parse_train_config(words)
    run.mkdir()
    (run / "run.json").write_text(json.dumps({"options": {name: value, "max_grad_norm": 0.5}}))
    (run / "metrics.0.jsonl").write_text('{"step": 1, "phase": 1}\n')
    assert parse_train_config(words, notices.append).optimizer.max_grad_norm == 0.5
    assert [notice.partition(";")[0] for notice in notices] == [f"--{name} has been removed"]

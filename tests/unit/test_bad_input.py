"""Bad input is refused before the first step, with the cause and the fix."""

import json
import re
import shutil
import zipfile

import h5py
import pytest
from conftest import CONFIGS, prepare
from harness import flags
from modes import LOGIT, OVERLAP, SWAP, TOP_K

from codistill.cli import main

APART = {"exchange_dir": "exchange", "team_index": 0}


@pytest.fixture
def refusal(refused, base_options, run):
    def message(*words, **options):
        text = refused(
            "train", "--dry_run", *flags(**base_options | {"output_dir": run} | options), *words
        )
        assert not run.exists()
        return text

    return message


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"num_ranks": 3, "num_teams": 2}, "3 rank(s) do not divide into 2 teams; start 2 or 4"),
        ({"num_ranks": 8, "train_batch_size": 100}, "a team's 8 rank(s); try 96 or 104"),
        ({"gradient_accumulation_steps": 5}, "5 --gradient_accumulation_steps; try 10 or 15"),
        ({"online_distillation": "logit", "num_teams": 1}, "only with --num_teams 2"),
        ({"input_file": "/no/such/*.hdf5"}, "/no/such/*.hdf5 does not exist"),
        (
            {"config_file": "bse"},
            "--config_file bse is neither a file nor one of the presets: base",
        ),
        ({"config_file": None}, "give the model's --config_file"),
        ({"init_checkpoint": "/no/such"}, "/no/such does not exist"),
        ({"max_steps": 1.5}, "--max_steps: must be a whole number"),
        ({"learning_rate": "nan"}, "--learning_rate: must be a number"),
        ({"warmup_proportion": 10}, "--warmup_proportion: must be at most 1"),
        ({"max_step": 3}, "unknown argument --max_step; did you mean --max_steps?"),
        ({"loss_scale": 8}, "only with --precision fp16"),
        (
            {"logit_payload": "topk"},
            "--logit_payload applies only with --online_distillation logit",
        ),
        (TOP_K | {"distillation_loss": "kl_divergence"}, "probability of every token"),
        (LOGIT | {"logit_payload_size": 4}, "only with --logit_payload topk or sampled"),
        (LOGIT | {"peer_dropout": True}, "--peer_dropout applies only with"),
        (LOGIT | {"swap_precision": "int8"}, "--swap_precision applies only with"),
        (SWAP | {"swap_delay": 2}, "--swap_delay applies only with --online_distillation overlap"),
        (OVERLAP | {"swap_delay": 3}, "--swap_delay 3 is longer than --distillation_steps 2"),
        (LOGIT | APART, "--exchange_dir applies only with"),
        (OVERLAP | APART, "--swap_delay cannot be kept with --exchange_dir"),
        ({"diloco_deadline": 5}, "--diloco_deadline applies only with --exchange_dir"),
        (APART, "--exchange_dir applies only with"),
        (APART | {"diloco_steps": 5, "timeout": 30}, "--diloco_deadline 60 must be less than"),
        (SWAP | APART | {"team_index": 2}, "--team_index 2 must be less than --num_teams 2"),
        (SWAP | {"team_index": 0}, "--exchange_dir and --team_index go together"),
        (SWAP | {"max_staleness": 9}, "--max_staleness applies only with --exchange_dir"),
        (SWAP | {"config_file": "tiny,mini,base"}, "names 3 models for 2 team(s)"),
        ({"diloco_steps": 5, "config_file": "tiny,mini"}, "every team needs one --config_file"),
        ({"tensor_parallel_size": 2, "num_ranks": 3}, "--tensor_parallel_size 2; start 2 or 4"),
        ({"apex": True}, "--apex has been removed; the built-in --optimizer lamb"),
        ({"peer_precision": "int8"}, "--peer_precision has been removed; peers compute at"),
        ({"swap_pull": 0.5}, "--swap_pull has been removed; to average the teams' weights"),
        ({"phase2": True}, "run phase 1 first"),
        ({"output_dir": "s4://bucket/run"}, "s4://bucket/run has an unknown scheme"),
        ({"vocab_file": "s4://bucket/vocab.txt"}, "--vocab_file: must be a local or mounted path"),
        (SWAP | APART | {"exchange_dir": "s3://key:secret@bucket"}, "must not hold a password"),
        ({"train_batch_size": "1e9"}, "--train_batch_size: must be at most 1,048,576"),
        ({"num_teams": "1e9"}, "--num_teams: must be at most 4,096"),
        ({"seed": "7" * 70}, "--seed: must be at most 1e+60"),
        ({"max_steps": "1e300"}, "--max_steps: must be at most 1,000,000,000,000"),
        ({"timeout": "1e300"}, "--timeout: must be at most"),
        ({"init_loss_scale": "1e39"}, "--init_loss_scale: must be at most 3e+38"),
    ],
)
def test_options(refusal, options, phrase):
    assert phrase in refusal(**options)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"vocab_size": 50}, "101 tokens, but the model has a vocab_size of 50"),
        ({"max_position_embeddings": 16}, "more than the model's max_position_embeddings of 16"),
    ],
)
def test_shards_that_the_model_cannot_take(refusal, tmp_path, change, phrase):
    (tmp_path / "model.json").write_text(json.dumps(CONFIGS["classic"] | change))
    message = refusal(config_file=tmp_path / "model.json")
    assert phrase in message and ("vocab_size" in change or "training_0.hdf5: row " in message)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda shard: shard.pop("input_mask"), "lacks input_mask"),
        (lambda shard: shard["input_mask"].__setitem__((3, 1), 0), "row 3 has an input_mask"),
        (lambda shard: shard["masked_lm_positions"].__setitem__((2, 0), 30), "masked position 30"),
        (lambda shard: shard["masked_lm_ids"].__setitem__((2, 0), -5), "token id -5"),
        (lambda shard: shard["next_sentence_labels"].__setitem__(4, 2), "label 2"),
        (lambda shard: shard["segment_ids"].resize(3, axis=0), "do not fit together"),
        (lambda shard: shard.attrs.__setitem__("codistill_format", 2), "a newer codistill"),
    ],
)
def test_broken_shards(refusal, assets, tmp_path, damage, phrase):
    data = shutil.copytree(assets / "phase1", tmp_path / "data")
    with h5py.File(data / "corpus_training_1.hdf5", "a") as shard:
        damage(shard)
    message = refusal(input_file=data)
    assert phrase in message and "corpus_training_1.hdf5" in message


def test_missing_and_truncated_files(refusal, assets, tmp_path):
    assert "no shards in" in refusal(input_file=tmp_path)
    assert "no training rows" in refusal(input_file=assets / "phase1" / "*test*")
    assert "--eval_steps needs" in refusal(
        input_file=assets / "phase1" / "*training*", eval_steps=2
    )
    whole = (assets / "phase1" / "corpus_training_0.hdf5").read_bytes()
    for name in ("cut_training.hdf5", "cut.zip"):
        (tmp_path / name).write_bytes(whole[: len(whole) // 2])
        assert f"{name} is damaged" in refusal(input_file=tmp_path / name)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("burn_in_steps = 5", "unknown key burn_in_steps; did you mean burnin_steps?"),
        ("[phase3]\nmax_steps = 5", "unknown table [phase3]"),
        ("[phase2]\nmax_stepz = 5", "unknown key max_stepz"),
        ('dynamic_masking = "yes"', "must be true or false"),
        ("max_steps = -1", "max_steps must be at least 1"),
        ('optimizer = "sgd"', "optimizer must be one of lamb, adam"),
        ("max_steps 5", "not valid TOML"),
        ("seed = 1\n\nmax_steps = " + "9" * 5000 + "\nbeta1 = 0", "line 3: a number is too long"),
        ("max_steps = 0x" + "f" * 5000, "max_steps is too long a number"),
        ("seed = 1\nmax_steps = " + "[" * 5000 + "]" * 5000, "line 2: nesting is too deep"),
    ],
    ids=lambda value: value[:20],
)
def test_recipes(refusal, tmp_path, text, phrase):
    (tmp_path / "mine.toml").write_text(text)
    message = refusal(recipe=tmp_path / "mine.toml")
    assert phrase in message and "mine.toml" in message


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('"use_relative_position": true', "use_relative_position True is not supported"),
        ('"embedding_size": 8', "embedding_size 8 is not supported; only 24 is"),
        ('"model_type": "modernbert", "rope_parameters": [1]', "rope_parameters must be a dict"),
        ('"model_type": "modernbert", "layer_types": 3', "layer_types must be a list"),
        ('"initializer_range": 1' + "0" * 400, "initializer_range must be a positive number"),
        ('\n"vocab_size": ' + "9" * 5000, "line 2: a number is too long"),
    ],
    ids=lambda value: value[:20],
)
def test_model_configs(refusal, tmp_path, text, phrase):
    (tmp_path / "model.json").write_text(f'{{"hidden_size": 24, {text}}}')
    message = refusal(config_file=tmp_path / "model.json")
    assert phrase in message and "model.json" in message


@pytest.mark.parametrize(
    ("flag", "phrase"),
    [
        ("--vocab_size=1e12", "at most 4,194,304"),
        ("--dupe_factor=1e9", "at most 1,000"),
        ("--seed=" + "7" * 70, "at most 1e+60"),
        ("--encoding=klingon", "--encoding klingon is not a known"),
        ("--output_dir=s4://bucket", "has an unknown scheme"),
    ],
)
def test_prepares_options(refused, assets, run, flag, phrase):
    argv = "prepare", assets / "text.txt", "--vocab_size=101", f"--output_dir={run}"
    assert phrase in refused(*argv, flag)


def test_shards_with_different_vocabularies_are_never_mixed(
    refusal, printed, base_options, assets, tmp_path
):
    data = tmp_path / "data"
    for name in ("phase1", "phase2"):
        shutil.copytree(assets / name, data / name)
    options = base_options | {"input_file": data, "output_dir": tmp_path / "dry"}
    assert "101 tokens" in printed("train", "--dry_run", *flags(**options))
    other = prepare(
        assets / "text.txt", output_dir=data / "other", vocab_size=110, max_seq_length=9
    )
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for path in sorted(data.glob("*/*")):
            archive.write(path, path.relative_to(data))
    for source in (data, data / "*" / "*.hdf5", tmp_path / "data.zip"):
        message = refusal(input_file=source)
        assert re.search(r"other(/vocab.txt)? and .*phase1(/vocab.txt)? differ", message)
    assert f"{other} has another vocabulary" in refusal(eval_dir=other)


def test_what_is_probably_a_slip_gets_a_notice(base_options, assets, tmp_path, capsys):
    def notices(*words, **options):
        options = base_options | {"output_dir": tmp_path / "run"} | options
        main(["train", "--dry_run", *map(str, words), *flags(**options)])
        out, err = capsys.readouterr()
        return err + "".join(line for line in out.splitlines() if line.startswith("note"))

    assert notices() == ""
    twice = notices("--eval_dir", assets / "phase2", eval_dir=assets / "phase1")
    assert f"so {assets / 'phase2'} is left out" in twice
    (tmp_path / "model.json").write_text(json.dumps(CONFIGS["classic"] | {"hiden_act": "relu"}))
    assert "did you mean hidden_act?" in notices(config_file=tmp_path / "model.json")
    data = shutil.copytree(assets / "phase1", tmp_path / "data")
    shutil.copy(data / "corpus_training_0.hdf5", data / "corpus_training_0.hdf5.bak")
    assert "hdf5.bak looks like a copy" in notices(input_file=data)

"""Bad input is refused before the first step, with the cause and the fix."""

import json
import shutil

import h5py
import pytest
from conftest import CONFIGS
from harness import flags
from test_loader import foreign_shard
from test_method import LOGIT, OVERLAP, SWAP, TOP_K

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
        ({"online_distillation": "logit", "num_teams": 1}, "needs --num_teams 2"),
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
        (SWAP | APART | {"diloco_steps": 5}, "--diloco_steps waits for every team"),
        (SWAP | APART | {"team_index": 2}, "--team_index 2 must be less than --num_teams 2"),
        (SWAP | {"team_index": 0}, "--exchange_dir and --team_index go together"),
        (SWAP | {"max_staleness": 9}, "--max_staleness applies only with --exchange_dir"),
        (SWAP | {"config_file": "tiny,mini,base"}, "names 3 models for 2 team(s)"),
        ({"diloco_steps": 5, "config_file": "tiny,mini"}, "every team needs one --config_file"),
        ({"tensor_parallel_size": 2, "num_ranks": 3}, "--tensor_parallel_size 2; start 2 or 4"),
        ({"fsdp": True, "apex": True}, "--apex takes norms on each rank alone"),
        ({"phase2": True}, "run phase 1 first"),
    ],
)
def test_options(refusal, options, phrase):
    assert phrase in refusal(**options)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"vocab_size": 50}, "outside the model's vocab_size of 50"),
        ({"max_position_embeddings": 16}, "more than the model's max_position_embeddings of 16"),
        ({"type_vocab_size": 1}, "type_vocab_size of 1"),
    ],
)
def test_shards_that_the_model_cannot_take(refusal, tmp_path, change, phrase):
    (tmp_path / "model.json").write_text(json.dumps(CONFIGS["classic"] | change))
    message = refusal(config_file=tmp_path / "model.json")
    assert phrase in message and "corpus_training_0.hdf5: row " in message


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
    ],
)
def test_recipes(refusal, tmp_path, text, phrase):
    (tmp_path / "mine.toml").write_text(text)
    message = refusal(recipe=tmp_path / "mine.toml")
    assert phrase in message and "mine.toml" in message


def test_every_rank_gives_the_same_refusal(train):
    train(3, num_teams=2).is_refused("3 rank(s) do not divide into 2 teams")


def test_a_fault_that_one_ranks_loader_meets_later_reaches_every_rank(train, tmp_path):
    with h5py.File(foreign_shard(tmp_path / "late_training.hdf5", 1030), "a") as shard:
        shard["input_ids"][1029, 2] = 40_000
    job = train(4, input_file=tmp_path, num_teams=2, num_workers=1, max_steps=10_000)
    job.is_refused("late_training.hdf5: row 1029 has token id 40000")


@pytest.mark.parametrize("name", ["metrics.0.jsonl", "run.json", "ckpt_100.pt.0"])
def test_another_programs_files_are_not_overwritten(train, run, name):
    run.mkdir()
    (run / name).write_text('{"theirs": 1}\n')
    train(2).is_refused(name, "use a new --output_dir")
    assert (run / name).read_text() == '{"theirs": 1}\n'

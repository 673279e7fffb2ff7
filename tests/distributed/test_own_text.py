"""`train --text`, token shards and mixtures, on real ranks."""

import json
import os
import shutil
import time

import pytest
import torch
import transformers
from conftest import documents, prepare, write_documents
from families import inputs, network
from harness import assert_same_run, flags, rows, snapshot, weights
from modes import ADAM, LOGIT, SWAP

from codistill.cli.train import parse_train_config
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import find_shards
from codistill.data.tokenizer.finding import find_vocabulary
from codistill.eval.held_out import held_out_rows
from codistill.job import text as text_module
from codistill.job.inspection import inspect


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """Two texts, token shards of each, and a RoBERTa with their BPE tokenizer."""
    folder = tmp_path_factory.mktemp("own")
    options = {"max_seq_length": 24, "test_fraction": 0.1}
    write_documents(folder / "a.txt", documents(60))
    write_documents(folder / "b.txt", [[s.upper() for s in d] for d in documents(20, seed=1)])
    prepare(
        folder / "a.txt", output_dir=folder / "a", tokenizer_type="bpe", vocab_size=300, **options
    )
    prepare(folder / "b.txt", output_dir=folder / "b", tokenizer=folder / "a", **options)
    network("roberta", vocab_size=300).save_pretrained(folder / "roberta")
    transformers.AutoTokenizer.from_pretrained(folder / "a").save_pretrained(folder / "roberta")
    return folder


@pytest.fixture
def continued(train, own):
    def start(ranks=1, **options):
        usual = {"text": own / "a.txt", "init_checkpoint": own / "roberta"}
        return train(ranks, **{"input_file": None, "config_file": None} | usual | options)

    return start


def loss_by_transformers(folder, shards, length=47):
    model, vocabulary = (
        transformers.AutoModelForMaskedLM.from_pretrained(folder),
        find_vocabulary(folder),
    )
    batch = next(
        held_out_rows(find_shards(str(shards)).test, Limits(300, length, 1, vocabulary), 128, 128)
    )
    labels = torch.tensor(batch.labels).long()
    return model(**inputs(model, batch), labels=labels.where(labels >= 0, -100)).loss.item()


def test_one_command_goes_from_text_to_a_better_model(continued, own, run, printed):
    continued(max_steps=40, num_workers=1).succeeds()
    before, after = rows(run, key="eval_mlm_loss")
    assert (before["step"], after["step"]) == (0, 40)
    assert after["eval_mlm_loss"] < before["eval_mlm_loss"] - 0.5
    for row, model in ((before, own / "roberta"), (after, run / "model")):
        expected = loss_by_transformers(model, run / "shards")
        assert row["eval_mlm_loss"] == pytest.approx(expected, rel=1e-4)
    again = json.loads(printed("evaluate", run / "model", "--input_file", run / "shards"))
    assert again["eval_mlm_loss"] == pytest.approx(after["eval_mlm_loss"], rel=1e-5)

    fill = transformers.pipeline("fill-mask", model=str(run / "model"))
    assert type(fill.model) is transformers.RobertaForMaskedLM
    best = fill("Ban dor [MASK] lin.")[0]
    shown = f"-> {best['token_str'].strip() or 'Ġ'} {best['score']:.0%}"
    assert shown in printed("fill-mask", run, "Ban dor [MASK] lin.")
    assert "(it was: " in printed("fill-mask", run, "--input_file", own / "a", "--num_examples=30")


@pytest.mark.parametrize("mode", [SWAP, LOGIT])
@pytest.mark.slow
def test_teams_resume_exactly_and_prepare_only_once(continued, own, run, tmp_path, mode):
    model = shutil.copytree(own / "roberta", tmp_path / "start")
    options = mode | {"init_checkpoint": model}
    continued(2, **options, output_dir=tmp_path / "whole").succeeds()
    first = continued(2, **options, steps_this_run=3).succeeds()
    assert "training tokens" in first.output and not (run / "model").exists()
    shutil.rmtree(model)
    assert "training tokens" not in continued(2, **options).succeeds().output
    assert_same_run(run, tmp_path / "whole")
    assert (run / "model" / "tokenizer.json").exists()


def test_a_run_that_goes_further_keeps_its_earlier_export(continued, run):
    continued().succeeds()
    earlier = (run / "model" / "model.safetensors").read_bytes()
    continued(max_steps=None, epochs=1).is_refused("--max_steps was 6")
    continued(max_steps=None, epochs=1, allow_changes="epochs").succeeds()
    assert (run / "model.1" / "model.safetensors").read_bytes() == earlier
    later = (run / "model" / "model.safetensors").read_bytes()
    shutil.rmtree(run / "model")
    continued(max_steps=None, epochs=1).succeeds()
    assert (run / "model" / "model.safetensors").read_bytes() == later != earlier


def test_other_text_is_refused_on_resume(continued, own):
    continued(steps_this_run=3).succeeds()
    continued(text=own / "b.txt").is_refused("the data", "--allow_changes data")
    continued(max_seq_length=20).is_refused("max_seq_length was 47, now 20")


def test_a_redacted_word_is_seen_though_the_size_is_the_same(continued, own, tmp_path):
    text = shutil.copy(own / "a.txt", tmp_path / "a.txt")
    continued(text=text, steps_this_run=3).succeeds()
    stamp, word = text.stat(), documents(1)[0][3].split()[1]
    text.write_text(text.read_text().replace(word, "x" * len(word)))
    os.utime(text, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    continued(text=text).is_refused("the data", "--allow_changes data")
    moved = shutil.copy(own / "a.txt", tmp_path / "moved.txt")
    assert "training tokens" not in continued(text=moved).succeeds().output


@pytest.mark.parametrize("flag", ["init_checkpoint", "tokenizer", None])
def test_a_model_in_the_place_of_the_export_stays(continued, own, run, flag):
    model = shutil.copytree(own / "roberta", run / "model")
    before = {path.name: path.read_bytes() for path in model.iterdir()}
    continued(**{flag: model} if flag else {}).is_refused(str(model), "another --output_dir")
    assert {path.name: path.read_bytes() for path in model.iterdir()} == before


@pytest.mark.parametrize(("asked", "size"), [(None, range(100, 513)), (64, [64])])
def test_a_new_model_gets_a_vocabulary_and_keeps_it(continued, assets, run, asked, size):
    options = {"init_checkpoint": None, "config_file": assets / "modern.json", "vocab_size": asked}
    first = continued(2, **options, num_teams=2, steps_this_run=3).succeeds()
    second = continued(2, **options, num_teams=2).succeeds()
    assert first.output.count("training tokens") == 1 and "training tokens" not in second.output
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    model = transformers.AutoModelForMaskedLM.from_pretrained(run / "model")
    assert len(tokenizer) == model.config.vocab_size and len(tokenizer) in size
    losses = [row["eval_mlm_loss"] for team in (0, 1) for row in rows(run, team, "eval_mlm_loss")]
    exported = loss_by_transformers(run / "model", run / "shards", 48)
    assert exported == pytest.approx(min(losses), rel=1e-4)


def prepare_slowly(rank):
    def slow(*arguments, usual=text_module.prepare):
        time.sleep(11)
        return usual(*arguments)

    text_module.prepare = slow


@pytest.mark.slow
def test_preparing_may_outlast_the_timeout(continued):
    continued(2, hook=prepare_slowly, timeout=10, max_steps=1).succeeds()


def test_bad_text_stops_every_rank(continued, own, tmp_path):
    (tmp_path / "rows.csv").write_text("id,body\n1,Ban dor.\n")
    continued(2, text=tmp_path / "rows.csv").is_refused("rows.csv", "--text_key")
    network("roberta", vocab_size=300).save_pretrained(tmp_path / "bare")
    continued(2, init_checkpoint=tmp_path / "bare").is_refused("--text needs a tokenizer")


def test_the_layout_does_not_change_a_run_on_a_mixture(train, assets, own, run, tmp_path):
    options = ADAM | {"config_file": assets / "exact.json", "input_weights": "1,2"}
    options |= {"input_file": f"{own / 'a'},{own / 'b'}", "learning_rate": 1e-3}
    job = train(**options).succeeds()
    train(2, **options, gradient_accumulation_steps=3, output_dir=tmp_path / "two").succeeds()
    losses = [[row["loss"] for row in rows(each)] for each in (run, tmp_path / "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert not [name for name in weights(run) if name.startswith("nsp")]
    (row,) = rows(run, key="eval_mlm_loss")
    a, b = row["eval_mlm_loss/a"], row["eval_mlm_loss/b"]
    assert a != b and row["eval_mlm_loss"] == pytest.approx((a + 2 * b) / 3)
    assert "67% of the samples" in job.output and f"b {b:.3f}" in job.output


def test_sentence_pairs_mix_too(train, assets, run, printed):
    phases = assets / "phase1", assets / "phase2"
    train(input_file=",".join(map(str, phases))).succeeds()
    (row,) = rows(run, key="eval_mlm_loss")
    for phase in phases:
        alone = json.loads(printed("evaluate", run, "--input_file", phase))["eval_mlm_loss"]
        assert row[f"eval_mlm_loss/{phase.name}"] == pytest.approx(alone, rel=1e-5)


def test_a_length_in_tokens(train, own, run):
    train(input_file=own / "a", max_steps=None, max_tokens=2000).succeeds()
    assert snapshot(run).position.step == 7  # 12 samples of 24 tokens make a step.
    assert rows(run)[-1]["tokens_seen"] == pytest.approx(7 * 12 * 24, rel=0.02)


def test_flags_overrule_what_text_assumes():
    def parsed(*words):
        usual = ["--output_dir=o", "--init_checkpoint=m"]
        return parse_train_config([*usual, *words])

    assert parsed("--text", "a", "b", "--text=c").as_json()["text"] == ["a", "b", "c"]
    assert parsed("--text=a").schedule.epochs == 3 and parsed("--text=a").eval.eval_on_start
    assert parsed("--text=a", "--max_steps=5").schedule.epochs is None
    assert parsed("--text=a", "--recipe=quickstart").schedule.epochs is None
    assert parsed("--input_file=a", "--recipe=quickstart", "--epochs=2").schedule.epochs == 2
    assert parsed("--input_file=a", "--input_file", "b").data.sources == ["a", "b"]
    assert parsed("--input_file=a", "--phase2", "--input_file=b").data.sources == ["a", "b"]


def test_refusals(refused, assets, own, base_options, run, tmp_path):
    def message(**options):
        given = base_options | {"input_file": own / "a", "output_dir": run} | options
        return refused("train", "--dry_run", *flags(**given))

    assert "either --text, or --input_file" in message(text=own / "a.txt")
    assert "either --text, or --input_file" in message(input_file=None)
    assert "one --shard_format" in message(input_file=f"{own / 'a'},{assets / 'phase1'}")
    assert "a weight for each of the 1 source" in message(input_weights="1,2")
    assert "must all be more than 0" in message(input_weights="0")
    assert "must be a number, not 'x'" in message(input_weights="x")
    assert "more than the 48 tokens" in message(max_seq_length=49)
    assert "must be at least 5" in message(max_seq_length=4)
    assert "unzip" in message(input_file=shutil.make_archive(tmp_path / "a", "zip", own / "a"))
    assert "no cache can serve" in refused(
        "cache-teacher", own / "roberta", "--input_file", own / "a"
    )
    assert not run.exists()


def test_inspect_finds_a_flipped_bit(own, tmp_path, capsys):
    shards = shutil.copytree(own / "a", tmp_path / "a")
    assert not inspect(shards, None) and "training: 1 sound, 0 bad" in capsys.readouterr().out
    data = bytearray((path := shards / "corpus_training_0.tok").read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    assert inspect(shards, None) and f"BAD {path} fails its checksum" in capsys.readouterr().out

"""Other trainers' checkpoints give their own model's logits, and their folders resume."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import older
import pytest
import reference
import torch
import transformers
from harness import assert_identical, flags, rows, snapshot, weights

from codistill.checkpoint.names import from_transformers
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import find_shards
from codistill.eval.held_out import held_out_rows
from codistill.models.config import read_config

WRITE_TENSORFLOW = """
import sys, numpy, tensorflow.compat.v1 as tf
tf.disable_eager_execution()
for name, values in numpy.load(sys.argv[1]).items():
    for slot in ("", "/adam_m", "/adam_v"):
        tf.Variable(values, name=name + slot)
step = tf.train.create_global_step()
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    tf.train.Saver().save(session, sys.argv[2], global_step=28252)
"""


@pytest.fixture
def given(assets):
    return flags(config_file=assets / "exact.json", vocab_file=assets / "phase1" / "vocab.txt")


@pytest.fixture
def ours(assets):
    """A model's weights, or any function of them, under our names."""
    config = read_config(assets / "exact.json", older.VOCABULARY)

    def convert(model, function=torch.clone):
        named = {name: function(w.detach()) for name, w in model.named_parameters()}
        return from_transformers(named, config)

    return convert


def assert_exports_as(model, source, given, printed, folder):
    printed("export", source, *given, "--output_dir", folder)
    exported = transformers.BertForPreTraining.from_pretrained(folder)
    assert_identical(exported.state_dict(), model.state_dict())


@pytest.mark.parametrize("spelling", older.SPELLINGS)
def test_every_spelling_exports_its_fp32_masters(tmp_path, given, printed, spelling):
    model, path = older.source_model(), tmp_path / "phase1_ckpt_500.pt"
    saved = older.checkpoint(model, 5, spelling, fp16=True)
    torch.save(saved, path, _use_new_zipfile_serialization=spelling != "nvidia")
    assert_exports_as(model, path, given, printed, tmp_path / "model")


def test_evaluate_gives_the_sources_loss(tmp_path, assets, given, printed):
    model, data = older.source_model(), assets / "phase1"
    torch.save({"model": older.weights_of(model)}, path := tmp_path / "model.ckpt-28252.pt")
    result = json.loads(printed("evaluate", path, given[0], "--input_file", data))
    batch = next(held_out_rows(find_shards(str(data)).test, Limits(101, 48, 2), 999, 999))
    loss = torch.nn.functional.cross_entropy(*reference.predict(model, batch)[0])
    assert result["eval_mlm_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_as_a_teacher_it_teaches_what_its_export_does(tmp_path, assets, given, printed, train):
    torch.save(older.checkpoint(older.source_model(), 5), path := tmp_path / "ckpt_5.pt")
    printed("export", path, *given, "--output_dir", tmp_path / "model")
    config = assets / "exact.json"
    train(teacher=path, teacher_config_file=config, output_dir=tmp_path / "a").succeeds()
    train(teacher=tmp_path / "model", output_dir=tmp_path / "b").succeeds()
    assert_identical(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_odd_weights_are_reported_and_bad_files_refused(
    tmp_path, base_options, assets, printed, refused
):
    path = tmp_path / "ckpt_100.pt.0"
    options = base_options | {"init_checkpoint": path, "output_dir": tmp_path / "run"}
    command = "train", "--dry_run", *flags(**options)
    held = older.weights_of(older.source_model())
    held = {name: w for name, w in held.items() if "seq_relationship" not in name}
    torch.save({"model": held | {"qa_outputs.bias": torch.zeros(2)}}, path)
    text = printed(*command)
    assert "lacks nsp.weight, nsp.bias" in text and "as they are: qa_outputs.bias" in text
    assert "give its JSON as --config_file" in refused("export", path, "--output_dir", tmp_path)
    assert "does not fit the config" in refused(*command, f"--config_file={assets / 'deep.json'}")
    path.write_bytes(path.read_bytes()[:3000])
    assert f"cannot read {path}: it is cut short" in refused(*command)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_nothing_in_a_pickle_is_run(tmp_path, given, printed, refused):
    model, path, mark = older.source_model(), tmp_path / "ckpt_1.pt", tmp_path / "ran.npy"
    extras = {"hook": Call(np.save, str(mark), 1), "loss": np.float32(2)}
    torch.save(older.checkpoint(model, 1) | extras, path)
    assert_exports_as(model, path, given, printed, tmp_path / "model")
    torch.save(older.checkpoint(model, 1) | {"hook": Call(os.mkdir, str(mark))}, path)
    assert "it would run posix.mkdir" in refused("export", path, *given, "--output_dir", mark)
    assert not mark.exists()


def assert_resumed(run, team, model, ours, updates):
    """After one step at a rate of zero, in which the moments all but stand still."""
    state = snapshot(run).read(team, "state")
    assert_identical(weights(run, team), ours(model))
    assert updates is None or state["optimizer.step"] == updates
    for key, function in (("exp_avg", lambda w: w / 2), ("exp_avg_sq", torch.square)):
        for name, moment in ours(model, function).items():
            torch.testing.assert_close(state[f"optimizer.{key}.{name}"], moment)


STILL = {"learning_rate": 0, "beta1": 1 - 1e-7, "beta2": 1 - 1e-7, "train_batch_size": 4}


@pytest.mark.parametrize(
    ("dialect", "name", "spelling", "phase2", "updates"),
    [
        ("nvidia", "ckpt_5.pt", "nvidia", {}, 6),
        ("nvidia", "ckpt_5.pt", "gamma", {"phase1_end_step": 5, "max_steps": 1}, 1),
        ("nvidia", "ckpt_5.pt", "nvidia", {"phase1_end_step": 2, "max_steps": 4}, 6),
        ("mlperf", "phase2_ckpt_20.pt", "fmha", {"max_steps": 6}, 6),
    ],
    ids=["phase 1", "into phase 2", "in phase 2", "mlperf"],
)
@pytest.mark.first_case
def test_an_old_folder_resumes(run, train, ours, dialect, name, spelling, phase2, updates):
    run.mkdir()
    torch.save(older.checkpoint(model := older.source_model(), 5, spelling, fp16=True), run / name)
    torch.save(older.checkpoint(older.source_model(1), 3), run / re.sub(r"\d+\.", "3.", name))
    before = {path: path.read_bytes() for path in run.iterdir()}
    options = STILL | phase2 | {"dialect": dialect, "phase2": bool(phase2)}
    job = train(**options, keep_n_most_recent_checkpoints=1).succeeds()
    assert f"resuming from {run / name}" in job.output
    assert [row["step"] for row in rows(run)] == [6]
    assert_resumed(run, 0, model, ours, updates)
    assert "has reached step 6" in train(**options).succeeds().output
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(("optimizer", "burnin"), [("lamb", 2), ("adam", 5)])
@pytest.mark.slow
def test_both_pfnet_teams_resume_with_their_peers(run, train, ours, optimizer, burnin):
    """With a burn-in of 5 the file's peer was never trained, so the live one must be fetched."""
    run.mkdir()
    models = [older.source_model(seed) for seed in range(4)]
    for team in (0, 1):
        saved = older.checkpoint(models[team], 5, optimizer=f"bert_{optimizer}")
        saved["another_model"] = older.weights_of(models[2 + team])
        torch.save(saved, run / f"ckpt_5.pt.{team}")
    torch.save(saved, run / "ckpt_9.pt.1")
    swap = {"online_distillation": "original", "burnin_steps": burnin, "distillation_steps": 3}
    job = train(2, dialect="pfnet", optimizer=optimizer, **STILL | swap).succeeds()
    assert "ckpt_9.pt.1 has no twin for team 0" in job.output
    for team in (0, 1):
        assert_resumed(run, team, models[team], ours, 6 if optimizer == "lamb" else None)
        state, peer = snapshot(run).read(team, "state"), 2 + team if burnin == 2 else 1 - team
        for name, weight in ours(models[peer]).items():
            assert_identical(state[f"codistiller.peer.{1 - team}.{name}"], weight)


@pytest.mark.slow
def test_nvidias_init_checkpoint_brings_its_moments(tmp_path, run, train, ours):
    torch.save(older.checkpoint(model := older.source_model(), 5), path := tmp_path / "ckpt_5.pt")
    options = {"init_checkpoint": path, "resume_from_checkpoint": True, "max_steps": 1}
    train(dialect="nvidia", **STILL | options).succeeds()
    assert_resumed(run, 0, model, ours, 1)


def test_moments_that_cannot_be_placed_are_refused(run, train):
    run.mkdir()
    saved = older.checkpoint(older.source_model(), 5)
    decayed, plain = (group["params"] for group in saved["optimizer"]["param_groups"])
    plain.append(decayed.pop())
    torch.save(saved, run / "ckpt_5.pt")
    train(2).is_refused("cannot match the optimizer state", "--init_checkpoint")


def test_a_checkpoint_that_tensorflow_wrote(tmp_path, given, printed):
    if find_spec("tensorflow") is None:
        pytest.skip("needs the 'tf' extra")
    model, values = older.source_model(), {}
    for name, weight in model.named_parameters():
        for pattern, replacement in {
            r"layer\.": "layer_",
            r"_embeddings\.weight": "_embeddings",
            r"LayerNorm\.weight": "LayerNorm.gamma",
            r"LayerNorm\.bias": "LayerNorm.beta",
            r"(predictions|seq_relationship)\.bias": r"\1.output_bias",
            r"seq_relationship\.weight": "seq_relationship.output_weights",
            r"weight$": "kernel",
            r"\.": "/",
        }.items():
            name = re.sub(pattern, replacement, name)
        values[name] = (weight.T if name.endswith("kernel") else weight).detach().numpy()
    np.savez(tmp_path / "values.npz", **values)
    arguments = tmp_path / "values.npz", tmp_path / "model.ckpt"
    subprocess.run([sys.executable, "-c", WRITE_TENSORFLOW, *arguments], check=True)
    assert_exports_as(model, tmp_path / "model.ckpt-28252", given, printed, tmp_path / "model")

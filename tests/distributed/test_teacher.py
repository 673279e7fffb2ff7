"""A frozen teacher: the maths, the three places where it can run, and what is refused."""

import json
import shutil
import signal
from functools import cache, partial

import faults
import h5py
import pytest
import reference
import torch
from conftest import CONFIGS, documents, prepare, write_documents
from harness import (
    Ranks,
    assert_identical,
    assert_same_run,
    flags,
    rows,
    snapshot,
    start_training,
    until,
    weights,
)
from modes import (
    ADAM,
    FSDP,
    LOGIT,
    OVERLAP,
    SWAP,
    TP,
    assert_follows_the_equations,
    assert_same_to_rounding,
)
from samples import foreign_shard

from codistill.checkpoint.loading import open_model
from codistill.cli import main
from codistill.teacher.stage import Stage

SOFT = {"teacher_weight": 2, "teacher_temperature": 1.5}
HIDDEN = SOFT | {"hidden_weight": 0.5, "task_weight": 0.3}


@pytest.fixture(scope="module")
def teachers(base_options, assets, tmp_path_factory):
    @cache
    def trained(config):
        run = tmp_path_factory.mktemp(config)
        options = base_options | {"config_file": assets / f"{config}.json", "seed": 7}
        start_training(1, output_dir=run, **options).succeeds()
        return run

    return trained


@pytest.fixture
def cached(assets, tmp_path):
    def make(teacher, name="cache", **options):
        options = {"input_file": assets / "phase1", "output_dir": tmp_path / name} | options
        main(["cache-teacher", str(teacher), *flags(**options, batch_size=7)])
        return tmp_path / name

    return make


@pytest.mark.parametrize(
    ("ranks", "teacher", "student", "options"),
    [
        (1, "deep", "exact", SOFT | {"teacher_loss": "kl_divergence", "dynamic_masking": True}),
        (2, "deep", "exact", HIDDEN | {"gradient_accumulation_steps": 2}),
        (2, "modern", "exact", SOFT | SWAP),
        (2, "classic", "modern", HIDDEN | LOGIT | ADAM),
    ],
)
@pytest.mark.first_case
def test_distillation_matches_the_equations(
    train, run, base_options, assets, teachers, ranks, teacher, student, options
):
    folder = teachers(teacher)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    theirs = reference.transformers_model(snapshot(folder).config(0), weights(folder)).double()
    options = base_options | options | {"config_file": assets / f"{student}.json"}
    assert_follows_the_equations(train, run, ranks, options | {"teacher": folder}, theirs)
    assert all(0 < row["teacher_loss"] <= row["distillation_loss"] for row in rows(run))
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("ranks", "teacher", "stages", "options"),
    [
        (1, "deep", 3, HIDDEN | {"gradient_accumulation_steps": 3, "num_workers": 1}),
        (2, "modern", 2, HIDDEN | LOGIT),
        (2, "deep", 1, SOFT | OVERLAP | {"swap_precision": "fp32"}),
    ],
)
@pytest.mark.first_case
def test_the_three_places_agree(train, tmp_path, teachers, cached, ranks, teacher, stages, options):
    source = {"teacher": teachers(teacher)}
    places = {
        "beside": (ranks, source),
        "ranks": (ranks + stages, source | {"teacher_ranks": stages}),
        "cached": (ranks, {"teacher_cache": cached(teachers(teacher), store_as="fp32")}),
    }
    for name, (count, place) in places.items():
        train(count, output_dir=tmp_path / name, **place, **options).succeeds()
        assert_same_to_rounding(tmp_path / name, tmp_path / "beside")


@pytest.mark.slow
def test_every_place_works_with_a_sharded_student(train, tmp_path, teachers, cached):
    source = {"teacher": teachers("deep")}
    train(2, output_dir=tmp_path / "plain", **source, **HIDDEN).succeeds()
    places = [
        (2, source | TP | FSDP),
        (4, source | TP | {"teacher_ranks": 2}),
        (2, TP | {"teacher_cache": cached(teachers("deep"), store_as="fp32")}),
    ]
    for n, (ranks, place) in enumerate(places):
        train(ranks, output_dir=tmp_path / str(n), **place, **HIDDEN).succeeds()
        assert_same_to_rounding(tmp_path / str(n), tmp_path / "plain")


@pytest.mark.slow
def test_smaller_caches_and_lower_precisions_come_close(train, tmp_path, teachers, cached):
    def loss(name, ranks=1, **place):
        train(ranks, output_dir=tmp_path / f"run-{name}", max_steps=1, **SOFT, **place).succeeds()
        return rows(tmp_path / f"run-{name}")[0]["teacher_loss"]

    teacher, top = teachers("deep"), {"temperature": 1.5}
    exact = loss("exact", teacher=teacher, config_file=None, init_checkpoint=teachers("exact"))
    loss = partial(loss, config_file=None, init_checkpoint=teachers("exact"))
    assert loss("half", teacher_cache=cached(teacher, "half")) == pytest.approx(exact, 1e-3)
    all_but_one = cached(teacher, "all", top_k=100, **top)
    assert loss("all", 2, teacher_cache=all_but_one, **TP) == pytest.approx(exact, 1e-4)
    assert 0 < loss("top", teacher_cache=cached(teacher, "top", top_k=8, **top)) < exact
    lowered = {"teacher": teacher, "teacher_precision": "bf16"}
    beside = loss("bf16", **lowered)
    assert beside != exact and beside == pytest.approx(exact, 0.02)
    assert loss("bf16-ranks", 3, teacher_ranks=2, **lowered) == beside


@pytest.mark.slow
def test_a_run_with_teacher_ranks_resumes_exactly(train, run, tmp_path, teachers):
    options = HIDDEN | SWAP | {"teacher": teachers("deep"), "teacher_ranks": 2, "max_steps": 40}
    options |= {"num_steps_per_checkpoint": 2}
    train(4, output_dir=tmp_path / "whole", **options).succeeds()
    train(4, hook=partial(faults.before_step, 4, 1, faults.die), **options).is_killed()
    job = train(4, hook=partial(faults.slow_steps, [0.2] * 4), **options)
    until(lambda: len((run / "metrics.0.jsonl").read_text().splitlines()) > 5)
    job.signal(3, signal.SIGTERM)
    job.is_stopped()
    assert 5 < snapshot(run).position.step < 40
    train(4, **options).succeeds()
    assert_same_run(run, tmp_path / "whole")
    other = train(4, **options | {"teacher": teachers("exact")})
    other.is_refused("the teacher's weights (--teacher) were", "--allow_changes teacher")


def wait_for_the_teacher_to_be_ahead(folder, rank):
    def predict(self, *arguments, inner=Stage.predict):
        (folder / f"taught.{len(list(folder.glob('taught.*')))}").touch()
        return inner(self, *arguments)

    Stage.predict = predict
    faults.before_step(1, 0, partial(until, (folder / "taught.1").exists), rank)


def test_teacher_ranks_work_ahead(train, run, tmp_path, teachers):
    hook = partial(wait_for_the_teacher_to_be_ahead, tmp_path)
    train(2, teacher=teachers("deep"), teacher_ranks=1, hook=hook).succeeds()
    assert len(rows(run)) == len(list(tmp_path.glob("taught.*"))) == 6


def test_a_stage_keeps_only_its_own_layers(teachers):
    model = open_model(str(teachers("deep"))).model()
    Stage(model, "fp32", index=1, stages=3)
    kept = {name.split(".")[1] for name in model.state_dict() if name.startswith("layers.")}
    assert kept == {"1"} and "words.weight" not in model.state_dict()


@pytest.mark.parametrize(("teacher", "layers"), [("deep", "0,2"), ("modern", "0,0,1")])
def test_the_student_starts_from_chosen_layers(train, run, teachers, teacher, layers):
    source = {"teacher": teachers(teacher), "config_file": None, "learning_rate": 0}
    train(1, init_teacher_layers=layers, max_steps=1, **source).succeeds()
    ours, theirs = weights(run), weights(teachers(teacher))
    for n, layer in enumerate(layers.split(",")):
        assert_identical(ours[f"layers.{n}.up.weight"], theirs[f"layers.{layer}.up.weight"])
    assert_identical(ours["words.weight"], theirs["words.weight"])


def cache_share(rank, argv):
    main(argv)


def test_a_cache_is_shared_out_resumed_and_mended(train, run, tmp_path, teachers):
    data = tmp_path / "data"
    data.mkdir()
    shard = foreign_shard(data / "big_training.hdf5", 2100)
    with h5py.File(shard, "a") as file:
        for name in ("input_ids", "masked_lm_ids"):
            file[name][:] = file[name][:] % 101
        file["input_ids"][:, 0] = 2
    argv = ["cache-teacher", str(teachers("exact")), f"--input_file={data}"]
    Ranks(2, cache_share, argv).succeeds()
    folder = data / "teacher-cache"
    first, second, third = sorted(folder.glob("0*"))
    written = first.stat().st_mtime_ns
    job = partial(train, input_file=data, teacher_cache=folder, train_batch_size=700, max_steps=3)

    second.unlink()
    job().is_refused("lacks 1 of its 3 blocks", "cache-teacher` again")
    main(argv)
    third.write_bytes(third.read_bytes()[:-1] + b"?")
    job().is_refused(f"{third} fails its checksum")
    main(argv)
    assert first.stat().st_mtime_ns == written
    job().succeeds()

    with h5py.File(shard, "a") as file:
        file["masked_lm_ids"][2000, 0] += 1
    job(output_dir=tmp_path / "other").is_refused(f"{second} was made from other rows or masks")


def test_refusals(refused, base_options, assets, run, tmp_path, teachers, cached):
    def refusal(**options):
        return refused("train", "--dry_run", *flags(**base_options | options, output_dir=run))

    teacher, top = teachers("deep"), cached(teachers("deep"), top_k=4)
    text = write_documents(tmp_path / "text.txt", documents(14, seed=1))
    other = prepare(text, output_dir=tmp_path / "other", vocab_size=101, max_seq_length=24)
    (wide := tmp_path / "wide.json").write_text(json.dumps(CONFIGS["exact"] | {"vocab_size": 104}))
    bare = shutil.copytree(assets / "phase1", tmp_path / "bare")
    (bare / "vocab.txt").unlink()
    for path in bare.glob("*.hdf5"):
        with h5py.File(path, "a") as file:
            file["input_ids"][:, 0] = 100
    for options, phrase in [
        ({"hidden_weight": 1}, "--hidden_weight applies only with --teacher"),
        ({"teacher": teacher, "input_file": other}, "another vocabulary than the teacher"),
        ({"teacher": teacher, "input_file": bare}, "the teacher's [CLS] is 2"),
        (
            {"teacher": teacher, "config_file": wide, "teacher_loss": "kl_divergence"},
            "vocab_size is 104 but the teacher's is 101",
        ),
        ({"teacher": teacher, "teacher_ranks": 4}, "more than the teacher's 3 layers"),
        ({"teacher": teacher, "teacher_ranks": 1, "num_ranks": 1}, "besides --teacher_ranks 1"),
        ({"teacher": teacher, "init_teacher_layers": "1,3"}, "must list layers from 0 to 2"),
        ({"teacher": teacher, "init_teacher_layers": "0,1"}, "does not fit the config"),
        ({"teacher_cache": tmp_path}, "is not a teacher's cache"),
        ({"teacher_cache": top, "teacher": teachers("exact")}, "made by another teacher"),
        ({"teacher_cache": top, "input_file": assets / "phase2"}, "made from other shards"),
        ({"teacher_cache": top, "dynamic_masking": True}, "the shards' stored masks"),
        ({"teacher_cache": top, "hidden_weight": 1}, "cannot give --hidden_weight"),
        ({"teacher_cache": top, "teacher_temperature": 2}, "a --teacher_temperature of 2"),
        ({"teacher_cache": top, "teacher_loss": "kl_divergence"}, "cannot give reverse_kl"),
    ]:
        assert phrase in refusal(**options)
    again = "cache-teacher", f"--input_file={assets / 'phase1'}", "--output_dir"
    assert "begun with another teacher" in refused(*again, top, teachers("exact"), "--top_k=4")
    assert "begun with other top_k" in refused(*again, top, teacher, "--top_k=5")
    assert "is not empty" in refused(*again, other, teacher)


def test_an_export_is_the_same_teacher_as_its_run(train, run, tmp_path, teachers, cached):
    main(["export", str(teachers("deep")), f"--output_dir={tmp_path / 'model'}"])
    train(1, teacher=tmp_path / "model", teacher_cache=cached(teachers("deep"))).succeeds()
    assert torch.tensor([row["teacher_loss"] for row in rows(run)]).gt(0).all()

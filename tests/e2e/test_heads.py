"""A model's heads and tokenizer are kept, or the command stops. No flag is ignored."""

import json
import shutil

import families
import pytest
import torch
import transformers
from conftest import WORDS, prepare
from harness import assert_identical, flags, weights
from labelled import CUES, write_pairs, write_table, write_task
from safetensors.torch import load_file, save_file

from codistill.cli import main

EVERY = [*families.FAST, *families.SLOW]
CLASSES = dict(enumerate(["troisième", "=FIRST", "<b>second</b>"]))
TAGS = dict(enumerate(["O", "I-name", "B-name"]))
STILL = {"learning_rate": 1e-30, "max_steps": 1, "precision": "fp32"}
ROW = {"input_ids": torch.tensor([[2, 9, 40, 17, 3]])}


@pytest.fixture
def saved(assets, tmp_path):
    def folder(family="bert", head="SequenceClassification", name="source", **changes):
        model = families.network(family, head, **changes)
        return families.save(model, tmp_path / name, assets / "phase1")

    return folder


@pytest.fixture(scope="module")
def token_shards(assets, tmp_path_factory):
    how = {"vocab_file": assets / "phase1/vocab.txt", "max_seq_length": 24, "test_fraction": 0.2}
    folder = tmp_path_factory.mktemp("tokens")
    return prepare(assets / "text.txt", output_dir=folder, shard_format="tokens", **how)


@pytest.fixture
def dry_run(base_options, run):
    return lambda **more: ("train", "--dry_run", *flags(**base_options | more, output_dir=run))


@pytest.fixture
def finetune(tmp_path):
    def command(model, files, **options):
        files = dict(zip(("train_file", "eval_file"), files, strict=True))
        return "finetune", model, *flags(**files, output_dir=tmp_path / "out", **STILL | options)

    return command


def tensors(folder):
    return load_file(folder / "model.safetensors")


def exported(source, folder):
    main(["export", str(source), f"--output_dir={folder}"])
    return folder


def loaded(folder):
    """In the class that the folder names, which must find every one of its weights."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"]
    return model


def assert_same_model(folder, source, atol=0):
    ours, theirs = loaded(folder), loaded(source)
    assert (type(ours), ours.config.id2label) == (type(theirs), theirs.config.id2label)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=atol)
    torch.testing.assert_close(ours(**ROW).to_tuple(), theirs(**ROW).to_tuple())


def add_dense_module(folder):
    (folder / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    (folder / "2_Dense").mkdir()
    save_file({"linear.weight": torch.ones(4, 16)}, folder / "2_Dense/model.safetensors")
    return folder


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize(
    "head", [False, "SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_export_keeps_the_head(saved, tmp_path, family, head):
    source = saved(family, head, id2label=CLASSES if "Class" in str(head) else None)
    assert_same_model(exported(source, tmp_path / "out"), source)
    assert_identical(tensors(tmp_path / "out"), tensors(source))


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize(
    ("kind", "head", "labels"),
    [
        ("classes", "SequenceClassification", CLASSES),
        ("tags", "TokenClassification", TAGS),
        ("scores", "SequenceClassification", {0: "similarity"}),
    ],
)
@pytest.mark.first_case
def test_finetune_goes_on_from_the_head(
    saved, finetune, printed, tmp_path, family, kind, head, labels
):
    source, files = saved(family, head, id2label=labels), write_task(tmp_path, kind)
    printed(*finetune(source, files))
    assert_same_model(tmp_path / "out", source, atol=1e-4)
    if kind == "classes":
        texts = [line.split(",")[0] for line in files[1].read_text().splitlines()[1:]]
        inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
            texts, padding=True, return_tensors="pt"
        )
        theirs = [labels[n].lower() for n in loaded(source)(**inputs).logits.argmax(1).tolist()]
        lines = (tmp_path / "out/predictions.jsonl").read_text().splitlines()
        assert [json.loads(line)["prediction"] for line in lines] == theirs


def numbered(folder, count):
    rows = [{"text": WORDS[n % count], "label": n % count} for n in range(32)]
    return [write_table(folder / name, rows) for name in ("train.csv", "dev.csv")]


@pytest.mark.parametrize("outputs", [1, 2])
def test_numbers_are_the_labels_of_a_head_that_names_none(
    saved, finetune, printed, tmp_path, outputs
):
    source, options = saved(num_labels=outputs), {"learning_rate": 0.01, "max_steps": 30}
    assert json.loads(printed(*finetune(source, numbered(tmp_path, 2), **options)))["accuracy"] == 1
    model, tokenizer = loaded(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(source)
    logits = model(**tokenizer(WORDS[:2], padding=True, return_tensors="pt")).logits
    assert logits.shape[1] == outputs and logits[1, -1] > logits[0, -1]


def test_finetune_replaces_a_head_only_when_asked(saved, finetune, refused, printed, tmp_path):
    classifier, files = saved(id2label=CLASSES), numbered(tmp_path, 3)
    assert "--label_names 'troisième' =FIRST" in refused(*finetune(classifier, files))
    files = write_task(tmp_path, "classes")
    others = {
        "a classifier for the labels a, b, c": saved(name="a", id2label=dict(enumerate("abc"))),
        "a token classifier": saved(head="TokenClassification", name="b", id2label=CLASSES),
        "a question-answering model": saved("mpnet", "QuestionAnswering", "c"),
        "one score": saved(name="d", num_labels=1),
        "several labels": saved(
            name="e", id2label=CLASSES, problem_type="multi_label_classification"
        ),
        "2_Dense": add_dense_module(saved(head=False, name="f")),
    }
    for phrase, source in others.items():
        assert phrase in (message := refused(*finetune(source, files))) and "--new_head" in message
        printed(*finetune(source, files, new_head=True))
        assert set(loaded(tmp_path / "out").config.id2label.values()) == set(CUES)
        shutil.rmtree(tmp_path / "out")
    write_task(tmp_path / "tasks/scores", "scores")
    where = flags(tasks=tmp_path / "tasks", output_dir=tmp_path / "scores")
    assert "--new_head" in refused("score", classifier, *where)


def test_finetune_names_what_it_leaves_out(saved, finetune, capsys, tmp_path):
    source = saved(head=False)
    save_file(tensors(source) | {"linear.weight": torch.ones(2)}, source / "model.safetensors")
    (source / "modules.json").write_text(json.dumps([{"path": "1_Pooling"}]))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    main(list(map(str, finetune(source, write_task(tmp_path, "classes")))))
    assert "does not use 1_Pooling, linear.weight, so" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["bert", "modernbert", "mpnet"])
def test_training_stops_before_it_loses_or_makes_up_a_head(
    saved, dry_run, refused, printed, family
):
    bare, classifier = saved(family, False, "bare"), saved(family)
    for options, phrase in [
        (
            {"init_checkpoint": bare, "config_file": None},
            "embeddings that it gives would get worse",
        ),
        ({"init_checkpoint": classifier, "config_file": None}, "that head would be lost"),
        ({"teacher": classifier}, "would not have that head"),
        ({"teacher": add_dense_module(bare)}, "2_Dense"),
    ]:
        assert phrase in (message := refused(*dry_run(**options))) and "finetune" in message
        assert (
            "no effect" not in printed(*dry_run(**options, new_head=True)).partition("new_head")[2]
        )
    assert "--new_head: no effect" in printed(*dry_run(new_head=True))


@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
@pytest.mark.first_case
def test_untrained_weights_outlast_resumes_phases_and_runs(
    saved, train, run, token_shards, tmp_path, family
):
    source = saved(family, "PreTraining" if family != "roberta" else True)
    others = {
        "mine.table": torch.randn(3, 2).half(),
        f"{family}.embeddings.position_ids": torch.arange(48)[None],
    }
    if family == "roberta":
        others |= {
            "roberta.pooler.dense.weight": torch.randn(16, 16),
            "roberta.pooler.dense.bias": torch.randn(16),
        }
    save_file(before := tensors(source) | others, source / "model.safetensors")
    options = {"input_file": token_shards, "config_file": None, "max_steps": 2}
    train(**options, init_checkpoint=source, steps_this_run=1).succeeds()
    shutil.rmtree(source)
    train(**options, init_checkpoint=source).succeeds()
    train(**options, phase2=True).succeeds()
    train(**options, init_checkpoint=run, output_dir=tmp_path / "next").succeeds()
    after = tensors(exported(tmp_path / "next", tmp_path / "out"))
    parts = ("pooler", "seq_relationship", "sop_classifier", "mine", "position_ids")
    untrained = [name for name in before if any(part in name for part in parts)]
    assert len(untrained) >= 4 and after.keys() == before.keys()
    assert_identical(*({name: each[name] for name in untrained} for each in (after, before)))
    words = f"{family}.embeddings.word_embeddings.weight"
    assert not torch.equal(after[words], before[words])
    loaded(tmp_path / "out")


def test_a_head_that_no_loss_reached_is_not_exported(saved, train, run, tmp_path, refused, assets):
    teacher = saved(head=False)
    options = {
        "teacher": teacher,
        "init_teacher_layers": "1",
        "task_weight": 0,
        "config_file": None,
    }
    train(**options).succeeds()
    assert "mlm.dense.weight" in weights(run)
    ours, theirs = tensors(exported(run, tmp_path / "out")), tensors(teacher)
    assert ours.keys() == {name for name in theirs if ".layer.1." not in name}
    assert_identical(ours["pooler.dense.weight"], theirs["pooler.dense.weight"])
    assert type(loaded(tmp_path / "out")) is transformers.BertModel
    assert "no masked-LM head" in refused("evaluate", run, "--input_file", assets / "phase1")

    train(**options | {"task_weight": 1}, phase2=True).succeeds()
    assert type(loaded(exported(run, tmp_path / "later"))) is transformers.BertForPreTraining


def test_a_start_is_known_by_its_weights(saved, train, tmp_path):
    source = saved(head=True)
    options = {"config_file": None, "max_steps": 2}
    train(**options, init_checkpoint=source).succeeds()
    train(**options, init_checkpoint=shutil.copytree(source, tmp_path / "copy")).succeeds()
    saved(head=True, seed=1)
    train(**options, init_checkpoint=source).is_refused("started from other weights")
    train(**options, init_checkpoint=source, allow_changes="init_checkpoint").succeeds()


@pytest.mark.parametrize("change", ["order", "casing"])
def test_another_tokenizer_is_refused(
    saved, finetune, dry_run, refused, printed, assets, tmp_path, change
):
    source, shards = saved(head=True), assets / "phase1"
    tokens = (shards / "vocab.txt").read_text().splitlines()
    if change == "order":
        tokens[50], tokens[51] = tokens[51], tokens[50]
    (other := tmp_path / "other").mkdir()
    (other / "vocab.txt").write_text("\n".join(tokens))
    (other / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": change == "order"}))
    for command in [
        ("export", source, "--output_dir", tmp_path / "export"),
        ("evaluate", source, "--input_file", shards),
        ("fill-mask", source, "a [MASK]"),
        ("cache-teacher", source, "--input_file", shards, "--output_dir", tmp_path / "cache"),
        finetune(source, write_task(tmp_path, "classes")),
        dry_run(init_checkpoint=source, config_file=None),
        dry_run(teacher=source),
        dry_run(),
    ]:
        assert "--vocab_file gives another" in refused(
            *command, "--vocab_file", other / "vocab.txt"
        )
        printed(*command, "--vocab_file", shards / "vocab.txt")
    assert "--tokenizer gives another" in refused(*dry_run(teacher=source, tokenizer=other))
    shutil.copytree(other, source, dirs_exist_ok=True)
    assert "another vocabulary" in refused("evaluate", source, "--input_file", shards)
    assert "another vocabulary" in refused(*dry_run(init_checkpoint=source, config_file=None))


def test_no_flag_is_ignored(saved, finetune, refused, capsys, assets, tmp_path):
    source, shards = saved(head=True), f"--input_file={assets / 'phase1'}"
    write_pairs(tmp_path / "tasks/blimp")
    files = write_task(tmp_path / "tasks/scores", "scores")
    score = "score", source, f"--tasks={tmp_path / 'tasks'}", f"--output_dir={tmp_path / 'scores'}"
    for flag in ("--team=0", "--step=3", f"--config_file={assets / 'exact.json'}"):
        assert flag.partition("=")[0] in refused("evaluate", source, shards, flag)
    assert "is a Hugging Face model" in refused(*score, "--team=1")
    idle = {"new_head": True, "max_seq_length": 64, "label_names": "a", "num_train_epochs": 9}
    for command, names in [
        (("evaluate", source, shards, "--max_seq_length=8"), ["max_seq_length"]),
        (("fill-mask", source, "a [MASK]", "--num_examples=5"), ["num_examples"]),
        (
            (
                "cache-teacher",
                source,
                shards,
                f"--output_dir={tmp_path / 'cache'}",
                "--top_k=2",
                "--store_as=fp16",
            ),
            ["store_as"],
        ),
        (finetune(source, files, **idle), idle),
        ((*score, "--only=blimp", "--seeds=1", "--optimizer=lamb"), ["seeds", "optimizer"]),
        (
            (
                *score,
                "--only=scores",
                "--seeds=1",
                "--max_pairs=2",
                "--num_train_epochs=1",
                "--max_steps=99",
            ),
            ["max_pairs", "max_steps"],
        ),
    ]:
        main(list(map(str, command)))
        lines = [
            line for line in capsys.readouterr().err.splitlines() if "no effect, since" in line
        ]
        assert {line.split(":")[1].strip(" -") for line in lines} == set(names)

"""Other families as students, peers and teachers, on real ranks."""

import json
import shutil
from functools import cache

import families
import pytest
import reference
import torch
import torch.nn.functional as F
import transformers
from conftest import CONFIGS
from harness import assert_same_run, flags, rows, snapshot, weights
from modes import FSDP, SWAP, TOP_K, TP, assert_follows_the_equations, assert_same_to_rounding

from codistill.checkpoint.loading import open_model
from codistill.cli import main
from codistill.cli.train import parse_train_config
from codistill.data.loader import Request
from codistill.data.seeds import derive_seed
from codistill.spec.run import build_run_spec

MODULES = {
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]),
    "sentence_bert_config.json": '{"max_seq_length": 24}',
    "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
}


@pytest.fixture(scope="module")
def folder_of(assets, tmp_path_factory):
    @cache
    def saved(family, **changes):
        model = families.network(family, **changes)
        return families.save(model, tmp_path_factory.mktemp(family), assets / "phase1")

    return saved


@pytest.fixture
def dry_run(base_options, run):
    return lambda **options: (
        "train",
        "--dry_run",
        *flags(**base_options | options, output_dir=run),
    )


def continuing(folder):
    return {"init_checkpoint": folder, "config_file": None}


def first_rows(options, run):
    spec = build_run_spec(
        parse_train_config(flags(**options, output_dir=run)), 1, torch.device("cpu")
    )
    return spec.samples().read(Request(derive_seed(42, "data", 1, 0), 0, 12))


@pytest.mark.slow
def test_unlike_families_codistil_under_a_teacher(train, run, tmp_path, base_options, folder_of):
    configs = [folder_of(family) / "config.json" for family in ("roberta", "distilbert")]
    options = SWAP | {"config_file": ",".join(map(str, configs)), "teacher": folder_of("mpnet")}
    options |= {"teacher_weight": 2, "teacher_temperature": 1.5}
    # Token 1 is padding to MPNet, whatever its config says, and no row holds it.
    teacher = families.network("mpnet").double()
    assert_follows_the_equations(train, run, 2, base_options | options, teacher)


@pytest.mark.slow
def test_a_model_that_transformers_runs_trains_as_ours_do(train, run, tmp_path, folder_of, printed):
    """BigBird has a pooler that nothing reads. Its dropout is on, and must resume too."""
    source = folder_of("big_bird", hidden_dropout_prob=0.1)
    options = continuing(source) | SWAP | {"checkpoint_activations": True, "eval_steps": 6}
    whole = train(4, output_dir=tmp_path / "whole", **options).succeeds()
    assert "BigBirdForMaskedLM runs through transformers" in whole.output
    train(4, steps_this_run=3, **options).succeeds()
    train(4, **options).succeeds()
    assert_same_run(run, tmp_path / "whole")
    assert rows(run)[-1]["distillation_loss"] > 0

    main(["export", str(run), f"--output_dir={tmp_path / 'export'}"])
    exported = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "export")
    name = "bert.encoder.layer.0.output.dense.weight"
    assert torch.equal(exported.state_dict()[name], weights(run)[f"network.{name}"])
    shards = snapshot(run).options["input_file"]
    loss = json.loads(printed("evaluate", tmp_path / "export", "--input_file", shards))
    expected = rows(run, key="eval_mlm_loss")[-1]["eval_mlm_loss"]
    assert loss["eval_mlm_loss"] == pytest.approx(expected, 1e-5)


def test_a_student_that_transformers_runs_has_its_losses(train, run, base_options, folder_of):
    options = continuing(folder_of("albert")) | {"teacher": folder_of("roberta")}
    given = first_rows(base_options | options, run)
    train(2, **options, **TOP_K | {"burnin_steps": 1}).succeeds()
    ((logits, labels),) = reference.predict(families.network("albert"), given)
    ((target, _),) = reference.predict(families.network("roberta"), given)
    first, *_, last = rows(run)
    assert first["mlm_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), 1e-4)
    assert first["teacher_loss"] == pytest.approx(
        reference.divergence(logits, [target]).item(), 1e-4
    )
    assert last["distillation_loss"] > last["teacher_loss"]


@pytest.mark.parametrize(("student", "teacher"), [("modernbert", "bert"), ("electra", "mpnet")])
def test_a_teacher_with_no_head_teaches_at_all_tokens(
    train, run, base_options, folder_of, student, teacher
):
    bare = {"head": False, "hidden_size": 24}
    options = continuing(folder_of(student)) | {"teacher": folder_of(teacher, **bare)}
    given = first_rows(base_options | options, run)
    job = train(1, task_weight=0, gradient_accumulation_steps=2, **options).succeeds()
    assert "teaches through its last hidden states at all tokens" in job.output
    ours = families.states(families.network(student), given) @ torch.eye(24, 16).T
    error = F.mse_loss(ours, families.states(families.network(teacher, **bare), given))
    first, *_, last = rows(run)
    assert first["loss"] == first["hidden_loss"] == pytest.approx(error.item(), 1e-4)
    assert last["hidden_loss"] < first["hidden_loss"]


@pytest.mark.slow
def test_a_teacher_with_no_head_is_the_same_in_every_layout(train, tmp_path, assets, folder_of):
    options = {"teacher": folder_of("modernbert", head=False), "config_file": assets / "exact.json"}
    train(1, output_dir=tmp_path / "plain", **options).succeeds()
    for n, (ranks, layout) in enumerate([(2, TP | FSDP), (4, {"teacher_ranks": 2})]):
        train(ranks, output_dir=tmp_path / str(n), steps_this_run=3, **layout, **options).succeeds()
        train(2, output_dir=tmp_path / str(n), **options).succeeds()
        assert_same_to_rounding(tmp_path / str(n), tmp_path / "plain")


@pytest.mark.parametrize(
    ("teacher", "rows_of_teacher", "rows_of_student", "top_k"),
    [("bert", 1101, 101, None), ("mpnet", 1101, 101, 100), ("bert", 101, 128, None)],
)
def test_spare_embedding_rows_are_left_out_of_the_teachers_predictions(
    train, run, tmp_path, base_options, folder_of, teacher, rows_of_teacher, rows_of_student, top_k
):
    folder = folder_of(teacher, vocab_size=rows_of_teacher)
    options = continuing(folder_of("roberta", vocab_size=rows_of_student)) | {"teacher": folder}
    if top_k:
        where = {"input_file": base_options["input_file"], "output_dir": tmp_path / "cache"}
        main(["cache-teacher", str(folder), *flags(**where, top_k=top_k)])
        options |= {"teacher_cache": tmp_path / "cache"}
    given = first_rows(base_options | options, run)
    train(1, max_steps=1, **options).succeeds()
    ((ours, _),) = reference.predict(families.network("roberta", vocab_size=rows_of_student), given)
    ((theirs, _),) = reference.predict(families.network(teacher, vocab_size=rows_of_teacher), given)
    logs = ours.log_softmax(1)[:, :101], theirs[:, :101].log_softmax(1)
    expected = F.kl_div(*logs, log_target=True, reduction="batchmean").item()
    assert rows(run)[0]["teacher_loss"] == pytest.approx(expected, 1e-4)


def test_a_new_student_has_no_rows_for_the_teachers_spare_ones(printed, dry_run, folder_of):
    assert (
        "101 tokens"
        in printed(*dry_run(teacher=folder_of("bert", vocab_size=1101))).split("\nteacher")[0]
    )


def test_a_sentence_model_keeps_its_modules_across_resumes(train, run, tmp_path, folder_of):
    source = shutil.copytree(folder_of("bert", head=False, note="kept"), tmp_path / "source")
    for name, text in MODULES.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    options = continuing(source) | {"num_steps_per_checkpoint": 1, "new_head": True}
    train(1, steps_this_run=1, **options).succeeds()
    shutil.rmtree(source)
    train(1, **options).succeeds()
    assert not (run / "snapshots" / "step-00000001").exists()
    main(["export", str(run), f"--output_dir={tmp_path / 'export'}"])
    assert {name: (tmp_path / "export" / name).read_text() for name in MODULES} == MODULES
    assert transformers.AutoModel.from_pretrained(tmp_path / "export").config.note == "kept"
    assert open_model(str(tmp_path / "export")).source_files.files.keys() > MODULES.keys()


def test_flags_that_cannot_work_are_refused(refused, dry_run, assets, tmp_path, folder_of):
    slow, fast, bare = folder_of("mpnet"), folder_of("bert"), folder_of("bert", head=False)
    for flag, value, model in [
        ("fsdp", True, continuing(slow)),
        ("tensor_parallel_size", 2, continuing(slow)),
        ("disable_weight_tying", True, continuing(slow)),
        ("checkpoint_activations", True, continuing(slow)),
        ("hidden_weight", 1, continuing(slow) | {"teacher": fast}),
        ("hidden_weight", 1, {"teacher": slow}),
        ("teacher_ranks", 1, {"teacher": slow}),
        ("tensor_parallel_size", 2, {"teacher": slow}),
    ]:
        message = refused(*dry_run(**model, **{flag: value}))
        assert f"--{flag} does not work with MPNetForMaskedLM" in message
    assert "does not fit the config" in refused(*dry_run(teacher=slow, init_teacher_layers="0"))
    assert "teaches at all tokens" in refused(*dry_run(teacher=bare, teacher_cache=tmp_path))
    where = flags(input_file=assets / "phase1", output_dir=tmp_path / "cache")
    assert "no masked-LM head" in refused("cache-teacher", bare, *where)
    assert "pass --top_k" in refused("cache-teacher", slow, *where)


def test_a_roberta_that_pads_with_another_token_gets_a_note(printed, dry_run, tmp_path):
    (path := tmp_path / "model.json").write_text(
        json.dumps(CONFIGS["exact"] | {"model_type": "roberta"})
    )
    assert "set pad_token_id" in printed(*dry_run(config_file=path))

"""`distill`: each kind of teacher, and its student in the teacher's own library."""

import json
import random
from dataclasses import replace

import families
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import WORDS, documents, write_documents
from harness import Ranks, assert_same_run, flags, rows, weights
from labelled import write_table, write_task
from scipy.stats import spearmanr

import codistill
from codistill.checkpoint.export import export
from codistill.checkpoint.loading import open_model
from codistill.cli import main
from codistill.finetuning.config import TaskConfig
from codistill.finetuning.texts import as_pairs, hold_out, read_rows
from codistill.models.batch import Batch
from codistill.models.build import build_meta_model
from codistill.models.families import ClassicConfig, ModernConfig, TaskShape
from codistill.students.layers import starting_layers, with_layers
from codistill.students.narrow import narrowed, with_width
from codistill.training.trial import random_rows

TEXTS = [document[0] for document in documents(8, seed=5)]
HEADS = {
    "classes": ("SequenceClassification", {"id2label": {0: "bad", 1: "good", 2: "plain"}}),
    "tags": ("TokenClassification", {"id2label": {0: "O", 1: "B-name", 2: "I-name"}}),
    "odds": ("SequenceClassification", {"num_labels": 1}),
}


def _distill(rank, argv):
    main(["distill", *argv])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("text") / "text.txt", documents(30))


@pytest.fixture
def distill(text, run):
    def start(teacher, *words, ranks=1, **options):
        usual = {"text": text, "output_dir": run, "max_steps": 4, "train_batch_size": 8}
        usual |= {"num_workers": 0, "precision": "fp32", "log_freq": 1}
        usual |= {} if "--num_layers" in words else {"num_layers": 2}
        return Ranks(ranks, _distill, [str(teacher), *map(str, words), *flags(**usual | options)])

    return start


@pytest.fixture
def teacher_of(assets, tmp_path):
    def saved(kind, family="bert", **changes):
        head, labels = HEADS.get(kind, (kind == "masked_lm", {}))
        depth = {"n_layers" if family == "distilbert" else "num_hidden_layers": 4}
        network = families.network(family, head, **depth, **labels, **changes)
        bare = families.save(network, tmp_path / "bare", assets / "phase1")
        export(open_model(str(bare)), tmp_path / "teacher")
        return tmp_path / "teacher"

    return saved


def logits(folder, kind, *texts):
    auto = getattr(transformers, f"AutoModelFor{HEADS[kind][0]}")
    model, found = auto.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True)
    inputs = inputs.convert_to_tensors("pt")
    found = model(**inputs).logits.detach()
    return found[inputs["attention_mask"].bool()] if kind == "tags" else found


def results(run):
    return codistill.Run(run).results()


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("family", ["mpnet", "deberta-v2", "electra", *families.FAST])
@pytest.mark.first_case
def test_a_student_with_every_layer_is_its_teacher(distill, teacher_of, run, family, kind):
    teacher = teacher_of(kind, family)
    distill(teacher, num_layers=4, learning_rate=0, max_steps=1).succeeds()
    assert rows(run)[0]["loss"] == pytest.approx(0, abs=1e-6)
    torch.testing.assert_close(logits(run / "model", kind, TEXTS), logits(teacher, kind, TEXTS))
    ours, theirs = (json.loads((f / "config.json").read_text()) for f in (run / "model", teacher))
    assert ours == theirs


@pytest.mark.parametrize(("kind", "drops"), [("odds", False), ("classes", True)])
@pytest.mark.first_case
def test_a_student_that_matches_values_has_no_dropout(distill, teacher_of, run, kind, drops):
    teacher = teacher_of(kind, hidden_dropout_prob=0.3)
    distill(teacher, num_layers=4, learning_rate=0, max_steps=1).succeeds()
    assert (rows(run)[0]["loss"] > 1e-5) == drops
    assert transformers.AutoConfig.from_pretrained(run / "model").hidden_dropout_prob == 0.3


def test_activations_are_checkpointed_without_dropout_too(teacher_of):
    saved, calls = open_model(str(teacher_of("odds", "electra"))), []
    model = saved.with_task(saved.own_task()).model()
    model.checkpoint_activations = True
    model.network.electra.encoder.layer[0].attention.register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    model(Batch.pack(*random_rows(0, 4, 8, 101)))["task"].sum().backward()
    assert len(calls) == 2 and not model.training


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("classes", [0, 1, 2, 3]),
        ("tags", [0, 1, 2, 3]),
        ("odds", [2, 5, 8, 11]),
        ("embedding", [0, 4, 7, 11]),
    ],
)
def test_each_kind_starts_from_its_own_layers(kind, layers):
    assert (
        starting_layers(ClassicConfig(num_hidden_layers=12, task=TaskShape(kind, 2)), 4) == layers
    )


@pytest.mark.parametrize("kind", ["tags", "classes", "odds"])
@pytest.mark.first_case
def test_the_first_loss_is_the_distance_between_transformers_outputs(
    distill, teacher_of, run, tmp_path, kind
):
    teacher, pairs = teacher_of(kind), [{"text": each} for each in TEXTS]
    text = write_table(tmp_path / "few.jsonl", pairs)
    options = {"learning_rate": 0, "max_steps": 1, "teacher_temperature": 2}
    distill(teacher, text=text, teacher_kind="classifier", **options).succeeds()
    own, theirs = (logits(folder, kind, TEXTS) for folder in (run / "model", teacher))
    logs = [(each / 2).log_softmax(1) for each in (own, theirs)]
    expected = 4 * F.kl_div(*logs, log_target=True, reduction="batchmean")
    if kind == "odds":
        expected = F.smooth_l1_loss(own, theirs, beta=0.5)
    assert expected > 1e-3 and rows(run)[0]["loss"] == pytest.approx(float(expected), rel=1e-3)


def test_students_learn_from_labels_and_are_measured_as_transformers_has_them(
    distill, assets, printed, run, tmp_path
):
    base = families.network("bert", num_hidden_layers=3)
    base = families.save(base, tmp_path / "base", assets / "phase1")
    train, dev = write_task(tmp_path, "classes")
    files, teacher = {"train_file": train, "eval_file": dev}, tmp_path / "teacher"
    printed("finetune", base, *flags(**files, output_dir=teacher, learning_rate=0.01, max_steps=60))
    shapes = "--num_layers", 1, 2, "--hidden_size", 8, 16
    job = distill(teacher, *shapes, **files, text=None, max_steps=80, learning_rate=0.01).succeeds()
    table, wanted = results(run), [line.split(",") for line in dev.read_text().splitlines()[1:]]
    assert list(table) == ["teacher", "1x8", "2x16"] and "accuracy" in job.output
    assert table["teacher"]["parameters"] > table["2x16"]["parameters"] > table["1x8"]["parameters"]
    for team, name in enumerate(("1x8", "2x16")):
        folder = run / "model" / name
        labels = transformers.AutoConfig.from_pretrained(folder).id2label
        guesses = logits(folder, "classes", [text for text, _ in wanted]).argmax(1).tolist()
        accuracy = np.mean([labels[at] == row[1] for at, row in zip(guesses, wanted, strict=True)])
        assert table[name]["accuracy"] == pytest.approx(accuracy) and accuracy > 0.9
        assert rows(run, team)[-1]["task_loss"] < rows(run, team)[0]["task_loss"]
        assert "dev.csv" in (folder / "README.md").read_text()


def embedder(folder, modes, dense):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense, Transformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    modules = [Transformer(str(folder), max_seq_length=20), Pooling(16, modes)]
    modules += [Dense(16 * len(modes), 12)] * dense + [Normalize()]
    prompts = {"prompts": {"query": f"{WORDS[0]} "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=modules, **prompts).save(str(folder.parent / "embedder"))
    return folder.parent / "embedder"


@pytest.mark.parametrize(
    ("family", "modes", "dense", "width"),
    [
        ("bert", ["mean"], False, 8),
        ("modernbert", ["cls", "max", "lasttoken"], True, 8),
        ("mpnet", ["weightedmean", "mean_sqrt_len_tokens"], True, None),
        ("roberta", ["cls"], False, None),
    ],
)
@pytest.mark.first_case
def test_an_embedders_student_keeps_its_space_and_its_prompts(
    distill, teacher_of, run, tmp_path, family, modes, dense, width
):
    from sentence_transformers import SentenceTransformer

    folder, rng = embedder(teacher_of("bare", family), modes, dense), random.Random(0)
    pairs = [{"sentence1": a, "sentence2": b, "score": rng.random()} for a in TEXTS for b in TEXTS]
    pairs = [pair for pair in pairs if pair["sentence1"] < pair["sentence2"]]
    table = write_table(tmp_path / "pairs.tsv", pairs)
    options = {"hidden_size": width, "max_steps": 20, "learning_rate": 3e-3}
    distill(folder, eval_file=table, train_file=table, **options).succeeds()
    student, teacher = SentenceTransformer(str(run / "model")), SentenceTransformer(str(folder))
    assert student.prompts == teacher.prompts and student.max_seq_length == 20
    first, second, scores = zip(*(pair.values() for pair in pairs), strict=True)
    own, theirs = (model.encode([*first, *second]) for model in (student, teacher))
    found, count = results(run)[f"2x{width or 16}"], len(pairs)
    assert found["cosine_with_teacher"] == pytest.approx((own * theirs).sum(1).mean(), abs=1e-4)
    for name, other in {"spearman": own, "spearman_with_teachers_index": theirs}.items():
        expected = spearmanr((own[:count] * other[count:]).sum(1), scores)[0]
        assert found[name] == pytest.approx(expected, abs=0.01)
    assert found["cosine_with_teacher"] > 0.8


@pytest.mark.parametrize("family", ["bert", "modernbert", "distilbert"])
@pytest.mark.first_case
def test_a_masked_lms_student_is_a_masked_lm(distill, teacher_of, run, family):
    distill(teacher_of("masked_lm", family), hidden_size=8, max_seq_length=16).succeeds()
    load = transformers.AutoModelForMaskedLM.from_pretrained
    model, found = load(run / "model", output_loading_info=True)
    assert not found["missing_keys"] and not found["mismatched_keys"]
    assert (model.config.hidden_size, model.config.num_hidden_layers) == (8, 2)
    assert (
        results(run)["teacher"]["agreement_with_teacher"]
        == 1
        > results(run)["2x8"]["agreement_with_teacher"]
    )


def test_a_stopped_run_resumes_exactly_and_ranks_change_nothing(distill, teacher_of, run, tmp_path):
    teacher, shapes = teacher_of("odds"), ("--num_layers", 1, 2, "--hidden_size", 8, 16)
    options = {"learning_rate": 1e-3, "distillation_weight": 1}
    whole = distill(teacher, *shapes, **options, output_dir=tmp_path / "whole")
    spread = {"ranks": 3, "teacher_ranks": 1, "gradient_accumulation_steps": 2}
    apart = distill(teacher, *shapes, **options, **spread, output_dir=tmp_path / "apart")
    distill(teacher, *shapes, **options, steps_this_run=2).succeeds()
    assert not (run / "model").exists()
    distill(teacher, "--num_layers", 1, 3).is_refused("--num_layers was [1, 2], now [1, 3]")
    distill(teacher, *shapes).succeeds()
    whole.succeeds(), apart.succeeds()
    assert_same_run(run, tmp_path / "whole")
    for team in range(2):
        ours, theirs = (
            [row["loss"] for row in rows(each, team)] for each in (run, tmp_path / "apart")
        )
        assert ours == pytest.approx(theirs, rel=1e-3)
    assert torch.equal(
        weights(run, 1)["words.weight"], open_model(str(teacher)).weights["words.weight"]
    )


@pytest.mark.parametrize("family", ["mpnet", "electra", *families.FAST])
@pytest.mark.first_case
def test_rows_are_varied_only_past_one_epoch(printed, teacher_of, text, run, family):
    usual = flags(text=text, output_dir=run, num_layers=1)
    command = "distill", teacher_of("classes", family), *usual, "--dry_run"
    assert "varied afresh" in printed(*command, "--epochs=2")
    assert "varied afresh" not in printed(*command, "--epochs=1")


@pytest.mark.parametrize("kind", ["tags", "bare", "classes"])
@pytest.mark.first_case
def test_rows_are_varied_alike_on_any_ranks(distill, teacher_of, run, tmp_path, kind):
    teacher, text = teacher_of(kind), write_documents(tmp_path / "few.txt", documents(2))
    options = {"text": text, "max_steps": 9, "train_batch_size": 4, "learning_rate": 1e-3}
    live = distill(teacher, **options, ranks=3, teacher_ranks=1, output_dir=tmp_path / "live")
    whole = distill(teacher, **options, ranks=2, output_dir=tmp_path / "whole")
    distill(teacher, **options, ranks=2, steps_this_run=5).succeeds()
    assert "varied afresh" in distill(teacher, **options, ranks=2).succeeds().output
    live.succeeds(), whole.succeeds()
    assert_same_run(run, tmp_path / "whole")
    ours, theirs = ([row["loss"] for row in rows(each)] for each in (run, tmp_path / "live"))
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "phrase"),
    [
        ("classes", {"num_layers": 5}, "--num_layers 5 is more than the teacher's 4"),
        ("classes", {"hidden_size": 12}, "a multiple of the teacher's heads, which are 8 wide"),
        ("classes", {"text": None}, "give the --text"),
        ("classes", {"masked_lm_prob": 0.2}, "--masked_lm_prob applies only to a masked LM"),
        ("classes", {"teacher_kind": "embedder"}, "must be classifier or cross_encoder"),
        ("classes", {"config_file": "tiny"}, "unknown argument --config_file"),
        ("classes", {"eval_file": "tags"}, "is a classifier for the labels bad, good, plain"),
        ("bare", {"eval_file": "absent.tsv"}, "absent.tsv"),
        ("masked_lm", {"eval_file": "dev.tsv"}, "applies only to a teacher that has a task"),
    ],
)
def test_bad_input_is_refused(refused, teacher_of, text, run, tmp_path, kind, options, phrase):
    if options.get("eval_file") == "tags":
        options = {"eval_file": write_task(tmp_path, "tags")[1]}
    usual = {"num_layers": 2, "text": text, "output_dir": run, "dry_run": True}
    assert phrase in refused("distill", teacher_of(kind), *flags(**usual | options))


def test_numbered_labels_stand_for_the_teachers(printed, teacher_of, text, run, tmp_path):
    table = [{"sentence": each, "label": at % 3} for at, each in enumerate(TEXTS)]
    files = {"text": text, "eval_file": write_table(tmp_path / "dev.tsv", table)}
    words = flags(**files, num_layers=1, output_dir=run, dry_run=True)
    assert "taken for the teacher's bad, good, plain" in printed(
        "distill", teacher_of("classes"), *words
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.txt",
            "One is here.\n\nTwo is here.\nOne is here.\n",
            [("One is here.",), ("Two is here.",)],
        ),
        ("a.tsv", "sentence\tlabel\na b\t1\nc d\t0\n", [("a b",), ("c d",)]),
        ("a.csv", "Passage;Query;\nc d;a b;\ng h;e f;\n", [("a b", "c d"), ("e f", "g h")]),
        (
            "a.jsonl",
            '{"title": "x y", "text": "a b"}\n{"title": "z y", "text": null}\n',
            [("a b",)],
        ),
        ("a.txt", "a b\tc d\ne f\tg h\n", [("a b", "c d"), ("e f", "g h")]),
        ("a.conll", "a\tO\nb\tB-x\n\nc\tO\n", [("a b",), ("c",)]),
    ],
)
def test_unlabelled_text_gives_a_row_for_each_line_or_record(tmp_path, name, content, expected):
    (path := tmp_path / name).write_text(content)
    assert read_rows([path], TaskConfig(train_file=path, eval_file=path), "text", []) == expected


def test_the_evaluations_rows_are_not_trained_on(printed, refused, teacher_of, text, run, tmp_path):
    dev = write_table(
        tmp_path / "dev.tsv", [{"text": t, "label": n % 3} for n, t in enumerate(TEXTS)]
    )
    words = "distill", teacher_of("classes"), *flags(num_layers=1, output_dir=run, eval_file=dev)
    assert "240 samples" in (output := printed(*words, "--dry_run", "--text", text, dev))
    assert "8 row(s) of --text are in --eval_file" in output
    assert "no rows but those of --eval_file" in refused(*words, "--dry_run", "--text", dev)


def test_other_results_are_not_overwritten(distill, teacher_of, run):
    run.mkdir()
    (run / "results.json").write_text("mine")
    distill(teacher_of("classes")).is_refused("--output_dir")
    assert (run / "results.json").read_text() == "mine"


@pytest.mark.slow
def test_from_python_with_ranks_and_a_tracker_to_onnx(teacher_of, text, run, tmp_path):
    options = {"text": text, "output_dir": run, "max_steps": 2, "report_to": "tensorboard"}
    done = codistill.distill(teacher_of("tags"), num_layers=[1, 2], num_ranks=2, **options)
    assert list(done.results()) == ["teacher", "1x16", "2x16"]
    assert len(list(run.glob("tensorboard/team.*/events.*"))) == 2
    assert (done.export(tmp_path / "served", team=1, int8=True) / "onnx").is_dir()
    torch.testing.assert_close(
        *(logits(f, "tags", TEXTS) for f in (tmp_path / "served", run / "model" / "2x16"))
    )


def test_text_past_the_limit_is_left_out_with_a_note(text, monkeypatch):
    monkeypatch.setattr("codistill.finetuning.texts.MOST_CHARACTERS", 500)
    found = read_rows([text], TaskConfig(train_file=text, eval_file=text), "text", notes := [])
    assert 5 < len(found) < 20 and notes == [f"only the first {len(found)} rows of {text} are used"]


@pytest.mark.parametrize("count", [1, 2, 3, 6, 11, 20, 22])
def test_a_modern_students_layers_keep_their_windows(count):
    layers, config = starting_layers(ModernConfig(), count), ModernConfig()
    assert layers == sorted(set(layers)) and layers[0] == 0 and layers[-1] < 22
    assert list(map(config.window, layers)) == list(map(config.window, range(count)))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_narrowing_starts_closer_to_the_teacher_than_slicing_does(teacher_of, family):
    saved = open_model(str(teacher_of("tags", family)))
    saved = with_layers(saved.with_task(saved.own_task()), [0])
    config = with_width(saved.config, 8)
    seen, unseen = (Batch.pack(*random_rows(seed, 32, 24, 101)) for seed in range(2))
    shapes = build_meta_model(config).state_dict()
    sliced = {k: saved.weights[k][tuple(map(slice, v.shape))] for k, v in shapes.items()}
    students = narrowed(saved, config, [seen]), replace(saved, config=config, weights=sliced)
    right, *found = (each.model()(unseen)["task"].detach() for each in (saved, *students))
    ours, plain = (F.mse_loss(each, right) for each in found)
    assert ours < 0.8 * plain


def test_no_held_out_query_is_trained_on():
    texts = [sentence for document in documents(20) for sentence in document]
    training, held_out = hold_out([(query, text) for query in texts[:30] for text in texts[30:40]])
    queries = {query for query, _ in as_pairs(training, varied=True)}
    assert len(held_out) == 30 and not queries & {query for query, _ in held_out}

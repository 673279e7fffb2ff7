"""`finetune`, and its result in transformers."""

import json

import families
import pytest
import torch
import transformers
from conftest import WORDS
from harness import ROOT, flags, start_training
from labelled import write_table, write_task

from codistill.cli import main
from codistill.data.loader import Request
from codistill.data.seeds import derive_seed
from codistill.data.tokenizer.training import train_bpe
from codistill.experiments.suite import read_suite
from codistill.finetuning.config import SuiteConfig, TaskConfig
from codistill.finetuning.rows import TokenRow
from codistill.finetuning.samples import TaskSamples
from codistill.finetuning.tasks import read_task

METRICS = {"classes": "accuracy", "scores": "spearman", "tags": "f1"}
BRIEF = {"learning_rate": 0.01, "max_steps": 6, "train_batch_size": 16}


@pytest.fixture(scope="module")
def pretrained(base_options, assets, tmp_path_factory):
    run = tmp_path_factory.mktemp("pretrained")
    options = base_options | {"config_file": assets / "modern.json", "output_dir": run}
    start_training(1, **options).succeeds()
    return run


@pytest.fixture
def finetune(printed, tmp_path):
    def results(model, files, output="out", **options):
        files = dict(zip(("train_file", "eval_file"), files, strict=True))
        words = flags(**files, output_dir=tmp_path / output, **BRIEF | options)
        return json.loads(printed("finetune", model, *words))

    return results


def predictions(folder):
    lines = (folder / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line)["prediction"] for line in lines]


@torch.no_grad()
def assert_transformers_agrees(folder, files):
    task = read_task(TaskConfig(train_file=files[0], eval_file=files[1]))
    tagging = task.kind == "tagging"
    kind = f"AutoModelFor{'Token' if tagging else 'Sequence'}Classification"
    model, found = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert list(model.config.id2label.values()) == task.label_names
    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(folder), []
    for texts in task.eval.texts:
        given = [texts] if tagging else texts
        inputs = tokenizer(
            *given, is_split_into_words=tagging, truncation=True, return_tensors="pt"
        )
        logits = model(**inputs).logits[0]
        if tagging:
            firsts = [inputs.word_ids().index(n) for n in range(len(texts))]
            theirs.append([task.label_names[logits[at].argmax()] for at in firsts])
        elif task.kind == "regression":
            theirs.append(pytest.approx(logits.item(), abs=1e-3))
        else:
            theirs.append(task.label_names[logits.argmax()])
    assert predictions(folder) == theirs


@pytest.mark.parametrize("kind", METRICS)
def test_a_run_learns_each_kind_of_task(finetune, pretrained, tmp_path, kind):
    files = write_task(tmp_path, kind)
    results = finetune(pretrained, files, max_steps=60)
    assert results[METRICS[kind]] > 0.9 and results["baseline"] < 0.6
    assert (results["train_rows"], results["eval_rows"]) == (96, 24)
    assert json.loads((tmp_path / "out" / "results.json").read_text()) == {"format": 1, **results}
    assert_transformers_agrees(tmp_path / "out", files)
    if kind == "scores":
        assert all(95 < value < 126 for value in predictions(tmp_path / "out"))


@pytest.mark.parametrize("kind", ["scores", "tags"])
@pytest.mark.parametrize("family", families.FAST | families.SLOW)
@pytest.mark.first_case
def test_every_family_predicts_the_same_in_transformers(finetune, assets, tmp_path, family, kind):
    network = families.network(family, head=kind == "tags")
    model = families.save(network, tmp_path / "model", assets / "phase1")
    finetune(model, files := write_task(tmp_path, kind), max_steps=2, learning_rate=1e-3)
    assert_transformers_agrees(tmp_path / "out", files)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("RobertaTokenizer", "tags"), *(("PreTrainedTokenizerFast", k) for k in ("scores", "tags"))],
)
def test_byte_level_bpe_splits_words_as_transformers_does(finetune, tmp_path, name, kind):
    network = families.network("roberta", vocab_size=300, max_position_embeddings=64)
    model = families.save(network, tmp_path / "model")
    tokenizer = train_bpe(lambda: [" ".join(WORDS)], 300, lowercase=False)
    roles = {"bos_token": "[CLS]", "eos_token": "[SEP]"}
    tokenizer.write(model, tokenizer_class=name, add_prefix_space=False, **roles)
    finetune(model, files := write_task(tmp_path, kind), max_steps=1, learning_rate=1e-4)
    assert_transformers_agrees(tmp_path / "out", files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    split = tokenizer(WORDS[:3], is_split_into_words=True).input_ids
    assert (split == tokenizer.encode(" ".join(WORDS[:3]))) == (kind == "tags")


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_a_result_can_be_fine_tuned_on_another_task(finetune, assets, tmp_path, family):
    model = families.save(families.network(family), tmp_path / "model", assets / "phase1")
    finetune(model, write_task(tmp_path, "classes"), "first")
    finetune(tmp_path / "first", files := write_task(tmp_path, "scores"), new_head=True)
    assert_transformers_agrees(tmp_path / "out", files)


def test_the_updates_are_those_of_transformers_with_adamw(finetune, assets, tmp_path):
    """Both start from the same head, and take the same batches without dropout."""
    model = families.save(
        families.network("bert", head=False), tmp_path / "model", assets / "phase1"
    )
    files = write_task(tmp_path, "classes")
    finetune(model, files, "start", learning_rate=1e-30, max_steps=1)
    finetune(model, files, max_steps=10, weight_decay_rate=0, warmup_proportion=0.2)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    theirs, tokenizer = load(tmp_path / "start"), transformers.AutoTokenizer.from_pretrained(model)
    assert torch.equal(theirs.bert.pooler.dense.weight, load(model).bert.pooler.dense.weight)
    train = read_task(TaskConfig(train_file=files[0], eval_file=files[1])).train
    optimizer = torch.optim.AdamW(theirs.parameters(), BRIEF["learning_rate"], weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 10)
    order = TaskSamples([[TokenRow([0], [0])]] * 96)
    for first in range(0, 160, 16):
        rows = order.read(Request(derive_seed(42, "data", 1, 0), first, 16)).next_sentence_labels
        inputs = tokenizer([train.texts[n][0] for n in rows], padding=True, return_tensors="pt")
        labels = torch.tensor([theirs.config.label2id[train.labels[n]] for n in rows])
        theirs(**inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    ours = load(tmp_path / "out")
    torch.testing.assert_close(ours(**inputs).logits, theirs(**inputs).logits, atol=1e-4, rtol=0)


def test_long_rows_are_cut_and_long_sentences_keep_every_word(pretrained, tmp_path, capsys):
    for kind, phrase in (("scores", "are cut to 8 tokens"), ("tags", "to fit 8 tokens")):
        train, dev = files = write_task(tmp_path, kind)
        options = {"train_file": train, "eval_file": dev, "output_dir": tmp_path / kind}
        main(["finetune", str(pretrained), *flags(**options, **BRIEF, max_seq_length=8)])
        notes = capsys.readouterr().err
        assert phrase in notes and "96 rows to train on" in notes and "step 6/6" in notes
        if kind == "scores":
            assert_transformers_agrees(tmp_path / kind, files)
    words = [json.loads(line)["tokens"] for line in dev.read_text().splitlines()]
    assert list(map(len, predictions(tmp_path / "tags"))) == list(map(len, words))


@pytest.mark.slow
def test_each_optimizer_learns_in_its_own_way(finetune, pretrained, tmp_path):
    files = write_task(tmp_path, "scores")
    names = "adam", "lamb", "muon"
    found = [finetune(pretrained, files, n, optimizer=n, max_steps=60)["pearson"] for n in names]
    assert min(found) > 0.7 and len(set(found)) == 3


def test_the_seed_decides_the_result(finetune, pretrained, tmp_path):
    files = write_task(tmp_path, "scores")
    first, again, other = (finetune(pretrained, files, str(n), seed=n // 2) for n in range(3))
    assert first == again != other


def test_refusals_lose_nothing(refused, pretrained, tmp_path):
    train, dev = write_task(tmp_path, "classes")
    command = "finetune", pretrained, *flags(train_file=train, eval_file=dev, **BRIEF)
    assert "is not empty" in refused(*command, "--output_dir", tmp_path)
    assert sorted(tmp_path.iterdir()) == [dev, train]
    command += "--output_dir", tmp_path / "out"
    assert "no column is named 'tag'" in refused(*command, "--label_column=tag")
    assert "lower --learning_rate" in refused(*command, "--learning_rate=1e30")
    write_table(dev, [{"text": "a b", "label": -1}])
    assert "give an --eval_file with the same labels" in refused(*command)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_the_published_tasks_are_read_whole():
    if not (folder := ROOT.parent / "shared" / "tasks").is_dir():
        pytest.skip("no ../shared/tasks")
    suite = read_suite(SuiteConfig(tasks=folder))
    assert list(map(len, suite.pop("blimp").paradigms.values())) == [1000] * 67
    found = {
        name: (len(task.train.texts), len(task.eval.texts), len(task.label_names), task.metric)
        for name, task in suite.items()
    }
    assert found == {
        "banking77": (10_003, 3080, 77, "accuracy"),
        "mrpc": (3668, 408, 2, "accuracy"),
        "sst2": (67_349, 872, 2, "accuracy"),
        "stsb": (5749, 1500, 1, "spearman"),
        "ud_ewt": (12_544, 2001, 17, "accuracy"),
        "wnut17": (3394, 1009, 13, "f1"),
    }

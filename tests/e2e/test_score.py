"""`score`, alone and at the end of `compare`, and the quick start's closing figure."""

import json
import runpy
import statistics
import subprocess
import sys

import families
import pytest
import torch
import transformers
from harness import ROOT, flags
from labelled import write_pairs, write_table, write_task

from codistill.checkpoint.loading import open_model
from codistill.cli import main
from codistill.data.rows import concatenate
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, find_shards
from codistill.eval.progress import Progress
from codistill.experiments.minimal_pairs import pseudo_log_likelihoods
from codistill.finetuning.config import QUICK_TASKS
from codistill.job.finetune import Finetuner

ODD = "<img src=x> $a^$|北京"
BRIEF = flags(learning_rate=0.01, max_steps=4)


@pytest.fixture(scope="module")
def models(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    networks = {"a": families.network("bert"), ODD: families.network("bert", head=False, seed=1)}
    return [
        families.save(each, folder / name, assets / "phase1") for name, each in networks.items()
    ]


@pytest.fixture
def tasks(tmp_path):
    write_task(tmp_path / "tasks" / "sts", "scores")
    write_pairs(tmp_path / "tasks" / "blimp")
    return tmp_path / "tasks"


@pytest.fixture
def command(tasks, tmp_path):
    return ["score", *BRIEF, f"--tasks={tasks}", f"--output_dir={tmp_path / 'out'}"]


def stored(folder):
    return json.loads((folder / "scores.json").read_text())


def test_one_table_with_json_and_a_page(command, models, tasks, tmp_path, printed):
    table = printed(*command, *models, "--random_baseline").splitlines()
    record = stored(out := tmp_path / "out")
    assert record["format"] == 1 and record["settings"]["seeds"] == [1, 2, 3]
    first, headless, floor = record["models"].values()  # One floor serves both models.

    files = {"train_file": tasks / "sts" / "train.tsv", "eval_file": tasks / "sts" / "dev.tsv"}
    alone = printed("finetune", models[0], *BRIEF, *flags(**files, seed=2, output_dir=out / "x"))
    found = [trial["metrics"]["spearman"] for trial in first["sts"]["trials"]]
    assert found[1] == json.loads(alone)["spearman"] and len(set(found)) == 3
    mean, std, grammar = statistics.mean(found), statistics.stdev(found), first["blimp"]["mean"]
    assert (first["sts"]["mean"], first["sts"]["std"]) == pytest.approx((mean, std))
    cells = (
        f"{100 * grammar:.1f} | {100 * mean:.1f} ± {100 * std:.1f} | {50 * (grammar + mean):.1f}"
    )
    assert table[0] == "| Model | blimp (accuracy) | sts (spearman) | Mean |"
    assert table[2] == f"| {models[0]} | {cells} |"
    assert "| no masked-LM head |" in table[3] and headless["blimp"]["mean"] is None
    assert table[4].startswith(f"| Random weights, like {models[0]} |")
    assert table[5:] == ["| Commonest label | 50.0 | 0.0 | 25.0 |"]
    assert [len(each["blimp"]["trials"]) for each in (first, floor)] == [1, 3]

    printed("report", out)
    page = (out / "index.html").read_text("utf-8")
    assert page == (out / "report" / "index.html").read_text("utf-8")
    assert "&lt;img src=x&gt; $a^$|北京" in page and ODD not in page
    assert f"{100 * mean:.1f} ± " in page and (out / "scores.png").exists()


@pytest.mark.slow
def test_it_goes_on_and_repeats_only_what_changed(
    command, models, tasks, tmp_path, printed, monkeypatch
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # The table needs no extra.
    seeds, train = [], Finetuner.train

    def stopped_once(self, task, seed, progress):
        seeds.append(seed)
        if seeds == [1, 2]:
            raise KeyboardInterrupt
        return train(self, task, seed, progress)

    monkeypatch.setattr(Finetuner, "train", stopped_once)
    with pytest.raises(SystemExit):
        printed(*command, models[0])
    assert len(stored(tmp_path / "out")["models"][str(models[0])]["sts"]["trials"]) == 1
    table = printed(*command, models[0])
    assert seeds == [1, 2, 2, 3]
    assert table == printed(*command, models[0], f"--output_dir={tmp_path / 'unbroken'}")

    def retrained(*words):
        seeds.clear()
        printed(*command, *words, "--seeds", "1")
        return bool(seeds)

    assert retrained(models[1]) and retrained(models[0], "--max_steps=3")
    assert not retrained(models[0])
    with (tasks / "sts" / "dev.tsv").open("a") as file:
        file.write("ban\tbar\t1.5\n")
    assert retrained(models[0])


def test_a_diverged_trial_does_not_end_the_others(command, models, printed):
    row = printed(*command, models[0], "--learning_rate=1e30", "--seeds=1").splitlines()[2]
    _, _, grammar, similarity, mean, _ = map(str.strip, row.split("|"))
    assert 0 <= float(grammar) <= 100 and (similarity, mean) == ("diverged", "")


def test_refusals_come_before_any_work(command, models, tasks, tmp_path, refused):
    assert "nowhere does not exist" in refused(*command, models[0], tmp_path / "nowhere")
    assert "must have a subfolder" in refused(*command, models[0], "--tasks", tasks / "sts")
    assert "holds other files" in refused(*command, models[0], "--output_dir", tasks)
    (tmp_path / "scores.json").write_text('{"format": 2}')
    assert "a newer codistill" in refused(*command, models[0], "--output_dir", tmp_path)
    write_table(tasks / "blimp" / "z.jsonl", [{"sentence_good": "a", "sentence_bad": None}])
    assert "z.jsonl, row 1: expected two sentences" in refused(*command, models[0])
    assert not (tmp_path / "out").exists()


@torch.no_grad()
def their_likelihood(network, ids, mask):
    ids, inner = torch.tensor(ids), torch.arange(1, len(ids) - 1)
    copies = ids.repeat(len(inner), 1)
    copies[inner - 1, inner] = mask
    return network(copies).logits.log_softmax(2)[inner - 1, inner, ids[inner]].sum().item()


@pytest.mark.parametrize("family", ["bert", "modernbert", "electra"])
def test_pseudo_log_likelihoods_are_transformers(family, tmp_path):
    network = families.network(family)
    model = open_model(str(families.save(network, tmp_path))).model()
    sentences = [[2, *range(10 + n, 20), 3] for n in (9, 0, 5, 6)]
    ours = pseudo_log_likelihoods(model, sentences, 4, Progress("", verbose=False))
    expected = [their_likelihood(network, ids, 4) for ids in sentences]
    assert ours.tolist() == pytest.approx(expected, abs=1e-4)


def test_the_likelier_sentence_wins_and_a_tie_is_half_right(command, models, tasks, tmp_path):
    network = transformers.AutoModelForMaskedLM.from_pretrained(models[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[0])
    worse, better = sorted(
        ["ban kor mila", "sumble ten"],
        key=lambda text: their_likelihood(network, tokenizer.encode(text), tokenizer.mask_token_id),
    )
    files = {"right": (better, worse), "tied": (worse, worse.upper()), "wrong": (worse, better)}
    for n, (name, (good, bad)) in enumerate(files.items(), 1):
        rows = [{"sentence_good": good, "sentence_bad": bad}] * n
        write_table(tasks / "own" / f"{name}.csv", rows)
    main([*command, str(models[0]), "--only=own"])
    (trial,) = stored(tmp_path / "out")["models"][str(models[0])]["own"]["trials"]
    assert trial["metrics"] == {"accuracy": 0.5, "right.csv": 1, "tied.csv": 0.5, "wrong.csv": 0}


@pytest.mark.slow
def test_compare_ends_with_scores_and_report_draws_them(
    base_options, tasks, tmp_path, printed, refused
):
    out = tmp_path / "out"
    command = ["compare", *flags(**base_options, output_dir=out), "--methods=alone", "--seeds=5"]
    assert "is not a folder" in refused(*command, "--tasks", tmp_path / "nowhere")
    assert "only with --tasks" in refused(*command, "--quick") and not out.exists()
    (tasks / "sts").rename(tasks / QUICK_TASKS[0])
    job = [sys.executable, "-m", "codistill", *command, f"--tasks={tasks}", "--quick"]
    row = subprocess.run(job, capture_output=True, check=True, text=True).stdout.splitlines()[-2]
    run = out / "runs" / "alone.5"
    direct = printed("score", run, *flags(tasks=tasks, quick=True, seeds=5, output_dir=out / "own"))
    assert row == direct.splitlines()[-2].replace(str(run), "alone")
    printed("report", out)
    page = (out / "report" / "index.html").read_text("utf-8")
    assert "Held-out loss" in page and f"<td>{row.split()[3]}</td>" in page
    assert (out / "report" / "scores.png").exists()


def test_the_quick_starts_closing_figure(assets, tmp_path):
    shards, network = assets / "phase1", families.network("bert")
    rows = concatenate(list(Reader(find_shards(str(shards)).test, Limits(101, 48, 2)).in_order()))
    mask = open_model(str(families.save(network, tmp_path, shards))).vocabulary.special_ids["mask"]
    hidden = (rows.input_ids == mask) & (rows.labels >= 0)
    truth = torch.tensor(rows.labels[hidden]).long()
    network.cls.predictions.bias.data[truth.mode().values] += 2
    guesses = network(**families.inputs(network, rows)).logits[hidden].argmax(1)
    verdict = runpy.run_path(str(ROOT / "launch" / "closing_figure.py"))["verdict"]
    text = verdict(str(families.save(network, tmp_path)), str(shards))
    assert f"{(guesses == truth).double().mean():.1%} of {len(truth)} " in text
    assert text.endswith(f" {truth.bincount().max() / len(truth):.1%}.")

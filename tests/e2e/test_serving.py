"""What an export gives to those who serve it: the model card, and ONNX."""

import dataclasses
import json
import logging
import sys

import families
import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from conftest import documents
from harness import ROOT, snapshot
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from codistill.checkpoint.card import Card, Scores, public_name, write_card
from codistill.checkpoint.export import export
from codistill.checkpoint.loading import open_model

TEXTS = [" ".join(document[: 1 + at % 3]) for at, document in enumerate(documents(5))]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("/home/ann/secret/train.csv", "train.csv"),
        ("clients/acme", "acme"),
        ("C:\\Users\\ann\\train.csv", "train.csv"),
        ("s3://bucket/secret/shards/", "shards"),
        ("https://ann:pass/word@host.example/a/train.csv?key=a/b#c", "train.csv"),
        ("s3://bucket", "..."),
        ("/home/ann/", "..."),
        ("~ann", "..."),
    ],
)
def test_a_card_keeps_only_the_last_name(source, name):
    assert public_name(source) == name


@pytest.mark.slow
def test_a_runs_card_has_its_facts_and_a_second_export_keeps_them(
    train, run, assets, tmp_path, printed, monkeypatch
):
    train(eval_steps=6).succeeds()
    export(open_model(str(run)), first := tmp_path / "first", Scores({"f1": 0.5}, f"{run}/dev.tsv"))
    card = ModelCard.load(first / "README.md")
    assert card.data.pipeline_tag == "fill-mask" and card.data.base_model is None
    scores = {each.metric_type: each.metric_value for each in card.data.eval_results}
    assert scores == {"loss": pytest.approx(snapshot(run).eval_losses[0], abs=1e-4), "f1": 0.5}
    assert "codistill train --recipe plain.toml --config_file classic.json" in card.text
    assert "- Data: `phase1`" in card.text and "`dev.tsv`" in card.text
    assert tmp_path.parent.name not in card.content and assets.name not in card.content
    printed("export", first, "--output_dir", second := tmp_path / "second")
    assert (second / "README.md").read_text() == (first / "README.md").read_text()

    cached = tmp_path / "hub" / "models--org--teacher" / "snapshots" / "main"
    cached.mkdir(parents=True)
    (cached / "config.json").write_text("{}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    options = {"teacher": "org/teacher", "num_layers": [2, 4], "text": ["/a/b.txt", "s3://c/d"]}
    dataclasses.replace(snapshot(run), options=options).commit()
    export(open_model(str(run)), tmp_path / "student")
    card = ModelCard.load(tmp_path / "student" / "README.md")
    assert card.data.base_model == "org/teacher"
    assert "codistill distill org/teacher --num_layers 2 4 --text b.txt d\n" in card.text


def test_users_text_stays_text_in_a_card(tmp_path):
    odd = '`` <b>é😀 [a](b) --> *c*: "d"\n---\n# e'
    labels = {"id2label": {0: odd, 1: "`"}}
    folder = families.save(families.network("bert", "SequenceClassification", **labels), tmp_path)
    card = Card.of_command("finetune", f"/a/{odd}", [f"/a/{odd}"], {"train_file": f"/a/{odd}"})
    write_card(folder, card := card.scored(Scores({odd: 1, "nan": float("nan"), "list": []}, odd)))
    loaded = ModelCard.load(folder / "README.md")
    (result,) = loaded.data.eval_results
    assert result.metric_type == result.dataset_name == odd.replace("\n", " ")
    tokens = MarkdownIt().parse(loaded.text)
    inline = {child.type for token in tokens for child in token.children or []}
    assert inline == {"text", "code_inline"}
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1", "h2", "h2"]
    (comment,) = (token.content for token in tokens if token.type == "html_block")
    assert comment.count(">") == 1 and json.loads(comment[16:-4])["base"] == card.base
    assert Card.of_model(open_model(str(folder))) == card


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    """pytest listens to loggers that do not propagate, and torch then describes its every step."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)


def saved_model(assets, folder, family, head, **changes):
    """It has a tokenizer that transformers loads."""
    network = families.network(family, head, **changes)
    export(
        open_model(str(families.save(network, folder / "bare", assets / "phase1"))), folder / "a"
    )
    return network, folder / "a"


def graph_outputs(folder, file="model.onnx"):
    """The outputs for `TEXTS` by name, and the inputs, as a server would make them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = dict(tokenizer(TEXTS, padding=True, truncation=True, return_tensors="np"))
    session = onnxruntime.InferenceSession(folder / "onnx" / file)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True)), inputs


def embedder(assets, folder, mode="mean", activation=torch.nn.Identity, more=()):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    _, encoder = saved_model(assets, folder, "bert", False, num_hidden_layers=1)
    pooling = modules.Pooling(16, mode)
    dense = modules.Dense(pooling.get_embedding_dimension(), 24, activation_function=activation())
    first = modules.Transformer(str(encoder), max_seq_length=20)
    last = [getattr(modules, name)(*values) for name, *values in more] or [modules.Normalize()]
    model = SentenceTransformer(modules=[first, pooling, dense, *last], device="cpu")
    model.save(str(folder / "embedder"), create_model_card=False)
    return model, folder / "embedder"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "activation"),
    [
        ("mean", torch.nn.Identity),
        (("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"), torch.nn.Tanh),
    ],
)
def test_an_embedders_graphs_give_its_embeddings(mode, activation, assets, tmp_path, printed):
    model, source = embedder(assets, tmp_path, mode, activation)
    report = printed("export", source, "--int8", "--output_dir", out := tmp_path / "out")
    expected = model.encode(TEXTS)
    found, _ = graph_outputs(out)
    assert list(found) == ["last_hidden_state", "sentence_embedding"]
    np.testing.assert_allclose(found["sentence_embedding"], expected, atol=1e-5)
    rounded = graph_outputs(out, "model_quantized.onnx")[0]["sentence_embedding"]
    assert 1e-4 < np.abs(rounded - expected).max() < 0.1
    assert "mean cosine" in report and report.splitlines()[1] in (out / "README.md").read_text()


@pytest.mark.slow
def test_an_unknown_module_is_left_to_sentence_transformers(assets, tmp_path, printed):
    _, source = embedder(assets, tmp_path, more=[("LayerNorm", 24)])
    printed("export", source, "--format", "onnx", "--output_dir", tmp_path / "out")
    assert list(graph_outputs(tmp_path / "out")[0]) == ["last_hidden_state"]


@pytest.mark.first_case
@pytest.mark.parametrize(
    ("family", "head", "labels"),
    [
        ("bert", "SequenceClassification", 1),
        ("bert", "PreTraining", 2),
        ("roberta", "SequenceClassification", 1),
        ("xlm-roberta", "TokenClassification", 5),
        ("distilbert", "SequenceClassification", 3),
        ("modernbert", "SequenceClassification", 3),
        ("modernbert", "MaskedLM", 2),
        ("mpnet", "SequenceClassification", 3),
        ("mpnet", False, 2),
    ],
)
def test_graphs_compute_what_transformers_does(family, head, labels, assets, tmp_path, printed):
    depth = {"num_hidden_layers": 1} if family == "bert" else {}  # Tracing a layer takes seconds.
    network, source = saved_model(assets, tmp_path, family, head, num_labels=labels, **depth)
    printed("export", source, "--int8", "--output_dir", out := tmp_path / "out")
    for file, tolerance in (("model.onnx", 1e-4), ("model_quantized.onnx", 0.2)):
        found, inputs = graph_outputs(out, file)
        expected = network(**{name: torch.tensor(each) for name, each in inputs.items()})[0]
        output, expected = found["logits" if head else "last_hidden_state"], expected.detach()
        real = inputs["attention_mask"] == 1 if output.ndim == 3 else slice(None)
        error = np.linalg.norm((output - expected.numpy())[real])
        assert error < tolerance * np.linalg.norm(expected.numpy()[real])
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        for private in (tmp_path, ROOT, sys.prefix):
            assert str(private).encode() not in path.read_bytes(), path


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["padding", "int8"])
def test_a_wrong_graph_leaves_nothing(fault, assets, tmp_path, refused, monkeypatch):
    from codistill.checkpoint import onnx_check

    _, source = saved_model(assets, tmp_path, "bert", "TokenClassification", num_hidden_layers=1)
    run = onnxruntime.InferenceSession.run

    def without_mask(session, names, inputs):
        return run(session, names, inputs | {"attention_mask": inputs["attention_mask"] * 0 + 1})

    if fault == "padding":
        monkeypatch.setattr(onnxruntime.InferenceSession, "run", without_mask)
    else:
        monkeypatch.setattr(onnx_check, "INT8_TOLERANCE", 1e-4)
    message = refused("export", source, "--int8", "--output_dir", tmp_path / "out")
    assert "failed its check" in message and ("without --int8" in message) == (fault == "int8")
    assert not list((tmp_path / "out").glob("*"))


def test_what_cannot_be_served_is_refused(tmp_path, refused, monkeypatch):
    out = ("--output_dir", tmp_path / "out")
    reader = families.save(families.network("bert", "QuestionAnswering"), tmp_path / "reader")
    assert "a question-answering model" in refused("export", reader, "--format=onnx", *out)
    assert "--vocab_file" in refused("export", reader, "--int8", *out)
    assert "--format onnx" in refused("export", reader, "--int8", "--format=transformers", *out)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "install the 'onnx' extra" in refused("export", "nowhere/at/all", "--int8", *out)
    assert not list((tmp_path / "out").glob("*"))

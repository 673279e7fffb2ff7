"""What an export gives to those who serve it: the model card, and ONNX."""

import dataclasses
import json

import families
import huggingface_hub
import pytest
from harness import snapshot
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from codistill.checkpoint.card import Card, Scores, public_name, write_card
from codistill.checkpoint.export import export
from codistill.checkpoint.loading import open_model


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

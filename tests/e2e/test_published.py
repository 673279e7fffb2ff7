"""Published models, fetched by name. Each test is skipped where its model cannot be fetched."""

import families
import pytest
import torch
import transformers
from conftest import prepare
from harness import rows
from matching import assert_matches_transformers
from samples import assert_near, padded_rows

from codistill.checkpoint.loading import open_model
from codistill.cli import main
from codistill.models.batch import Batch
from codistill.storage.hub import locate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("name", "lengths", "error"),
    [
        ("google-bert/bert-base-uncased", (40, 33, 9), 2e-4),
        ("FacebookAI/roberta-base", (40, 9), 2e-4),
        ("distilbert/distilbert-base-uncased", (40, 9), 2e-4),
        # A change in the last bit of its norms moves transformers' own gradients by up to 1.2e-3.
        ("answerdotai/ModernBERT-base", (90, 21), 5e-3),
    ],
)
@pytest.mark.slow
def test_logits_and_gradients_match_transformers(hub, name, lengths, error):
    folder = hub(name)
    ours = open_model(name).model()
    assert ours.config.unpadded
    theirs = getattr(transformers, ours.config.architecture).from_pretrained(folder).eval()
    assert_matches_transformers(ours, theirs, padded_rows(ours.config.vocab_size, lengths), error)


def test_a_process_asks_the_hub_once_for_a_model(hub, monkeypatch):
    folder = hub(MINILM)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    assert locate(MINILM) == folder


@pytest.mark.parametrize("name", [MINILM, "sentence-transformers/all-mpnet-base-v2"])
@torch.no_grad()
@pytest.mark.slow
def test_a_sentence_models_states_match_transformers(hub, name):
    theirs, given = transformers.AutoModel.from_pretrained(hub(name)).eval(), padded_rows(30_000)
    ours = open_model(name).model(needs_head=False)
    states = ours.final_states(Batch.pack(*given).at_all_tokens())
    assert_near(states, families.states(theirs, given), "states")


@pytest.mark.slow
def test_a_sentence_model_teaches_a_shallow_copy_that_keeps_its_modules(
    hub, train, run, assets, tmp_path
):
    source, exported = hub(MINILM), tmp_path / "export"
    sizes = {"max_seq_length": 24, "dupe_factor": 1, "test_fraction": 0, "num_workers": 1}
    where = {"output_dir": tmp_path / "shards", "vocab_file": source / "vocab.txt"}
    options = {"input_file": prepare(assets / "text.txt", **where, **sizes), "config_file": None}
    options |= {"teacher": MINILM, "init_teacher_layers": "0,5", "task_weight": 0}
    train(1, optimizer="adam", learning_rate=2e-4, **options).succeeds()
    first, *_, last = rows(run)
    assert last["hidden_loss"] < 0.8 * first["hidden_loss"]

    main(["export", str(run), f"--output_dir={exported}"])
    assert transformers.AutoModel.from_pretrained(exported).config.num_hidden_layers == 2
    for name in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
        assert (exported / name).read_bytes() == (source / name).read_bytes()

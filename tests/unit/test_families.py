"""Each family loads from, computes as, and exports to transformers' own class."""

import json

import families
import pytest
import torch
import transformers
from conftest import CONFIGS
from matching import assert_matches_transformers
from safetensors.torch import load_file, save_file
from samples import assert_near, padded_rows

from codistill.checkpoint.export import export
from codistill.checkpoint.loading import SavedModel, open_model
from codistill.checkpoint.snapshot import config_setting
from codistill.errors import InputError
from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import limits_of, parse_config

ROWS = padded_rows(101)


def reloaded(folder):
    model, found = transformers.AutoModelForMaskedLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(found.values())
    return model


@pytest.mark.parametrize(
    ("family", "tied"),
    [(family, True) for family in families.FAST | families.SLOW]
    + [("roberta", False), ("distilbert", False), ("electra", False)],
)
def test_a_family_matches_transformers_and_exports_to_its_class(tmp_path, family, tied):
    theirs = families.network(family, tie_word_embeddings=tied, eos_token_id=7, note="kept")
    saved = open_model(str(families.save(theirs, tmp_path / "source")))
    assert saved.config.unpadded == (family in families.FAST)
    assert parse_config(config_setting(saved.config), "snapshot") == saved.config
    ours, batch = saved.model(), Batch.pack(*ROWS)
    assert_matches_transformers(ours, theirs, ROWS)
    states = families.states(theirs, ROWS)
    assert_near(ours.final_states(batch), states[batch.outputs], "final states")
    assert_near(ours(batch, states=True)["states"], states, "all states")

    export(saved, tmp_path / "export")
    back = reloaded(tmp_path / "export")
    assert type(back) is type(theirs)
    assert (back.config.eos_token_id, back.config.note) == (7, "kept")
    given = families.inputs(theirs, ROWS)
    torch.testing.assert_close(back(**given).logits, theirs(**given).logits)


def test_bert_without_its_next_sentence_head_is_a_masked_lm(tmp_path):
    whole = parse_config(CONFIGS["classic"] | {"vocab_size": 101}, "test")
    config = whole.without_next_sentence()
    assert "next_sentence_head" not in whole.to_json()
    assert parse_config(config_setting(config), "snapshot") == config != whole
    ours = build_model(config).eval()
    export(SavedModel("test", config, ours.state_dict(), None), tmp_path / "export")
    assert open_model(str(tmp_path / "export")).config.architecture == "BertForMaskedLM"
    assert_matches_transformers(ours, reloaded(tmp_path / "export"), ROWS)


@pytest.mark.parametrize(
    ("values", "length", "segments"),
    [
        ({"model_type": "bert"}, 514, 2),
        ({"model_type": "bert", "type_vocab_size": 1}, 514, None),
        ({"model_type": "roberta", "type_vocab_size": 1}, 512, None),
        ({"model_type": "distilbert"}, 514, None),
        ({"model_type": "mpnet"}, 512, None),
        ({"model_type": "albert"}, 514, 2),
    ],
)
def test_limits_are_what_the_model_really_takes(values, length, segments):
    config = parse_config(values | {"max_position_embeddings": 514}, "test")
    assert limits_of(config)[1:3] == (length, segments)
    assert limits_of(config.without_next_sentence()) == limits_of(config)


def test_distilbert_drops_out_where_transformers_does(tmp_path, monkeypatch):
    theirs = families.network("distilbert", dropout=0.5).train()
    ours = open_model(str(families.save(theirs, tmp_path))).model().train()
    # Scaling in place of dropping shows where each dropout is, whatever its random numbers.
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: x * (1 - self.p))
    monkeypatch.setattr("codistill.ops.cpu.ops.dropout", lambda x, rate: x * (1 - rate))
    assert_matches_transformers(ours, theirs, ROWS)


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("layer.1.", "layer.1._orig_mod._checkpoint_wrapped_module."),
        lambda name: "lm_head.decoder.weight" if "word_embeddings" in name else name,
    ],
)
def test_weights_load_whatever_wrapped_the_model(tmp_path, family, rename):
    path = families.save(families.network(family), tmp_path) / "model.safetensors"
    expected = open_model(str(tmp_path)).model().state_dict()
    save_file({rename(name): t.clone() for name, t in load_file(path).items()}, path)
    torch.testing.assert_close(open_model(str(tmp_path)).model().state_dict(), expected)


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
@pytest.mark.parametrize("change", [{"intermediate_size": 8}, {"num_hidden_layers": 3}])
def test_weights_that_do_not_fit_their_config_are_refused(tmp_path, family, change):
    path = families.save(families.network(family), tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=f"{tmp_path} does not fit"):
        open_model(str(tmp_path)).model()


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "mpnet"])
def test_a_bare_encoder_gives_states_but_no_predictions(tmp_path, family):
    theirs = families.network(family, head=False)
    saved = open_model(str(families.save(theirs, tmp_path)))
    with pytest.raises(InputError, match="no masked-LM head"):
        saved.model()
    ours = saved.model(needs_head=False)
    assert ours.heads == ()
    states = ours.final_states(Batch.pack(*ROWS).at_all_tokens())
    assert_near(states, families.states(theirs, ROWS), "states")


@pytest.mark.parametrize(
    ("modules", "phrase"),
    [([{"path": "../elsewhere"}], "outside the model's folder"), ({}, "a list of modules")],
)
def test_a_bad_list_of_modules_is_named(tmp_path, modules, phrase):
    families.save(families.network("bert"), tmp_path)
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match=f"modules.json.*{phrase}"):
        open_model(str(tmp_path))

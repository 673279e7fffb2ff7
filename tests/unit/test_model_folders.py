"""A model's folder means what it means to transformers, or else it is refused."""

import json
import sys

import pytest
import tokenizers
import torch
import transformers
from conftest import WORDS
from families import network, save
from labelled import write_task
from safetensors.torch import load_file, save_file

from codistill.checkpoint.loading import open_model
from codistill.data.tokenizer.finding import find_vocabulary, open_vocabulary
from codistill.data.tokenizer.training import train_bpe, train_wordpiece
from codistill.errors import InputError
from codistill.models.config import parse_config

TEXT = f"{' '.join(WORDS)} Ban Dor naïve café 東京 covid-19 <x>"
PAIR = f"{WORDS[3]}  Ban, NAÏVE café 東京 covid-19 <x>dor", "Lin [MASK] <mask> [SEP]dor"
ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")}
ROLES |= {"bos_token": "[CLS]", "eos_token": "[SEP]"}


def write(folder, **files):
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))


def defined(kind):
    """Each has a step of its own, which transformers' named classes drop."""
    if kind == "unigram":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram())
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
        trainer = tokenizers.trainers.UnigramTrainer(special_tokens=special, unk_token="[UNK]")
        tokenizer.train_from_iterator([TEXT], trainer)
    else:
        train = train_bpe if kind == "bpe" else train_wordpiece
        made = train(lambda: [TEXT], 330 if kind == "bpe" else 120, lowercase=False)
        tokenizer = tokenizers.Tokenizer.from_str(made.definition)
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    return tokenizer


def assert_same_ids(folder):
    """Also after each way of writing it, whoever reads that."""
    ours, theirs = find_vocabulary(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for name in ("kept", "exported"):
        (folder / name).mkdir()
    ours.write(folder / "kept")
    ours.export(folder / "exported", 512, token_types=True)
    for each in (folder, folder / "kept", folder / "exported"):
        assert find_vocabulary(each).model_tokenizer().encode(*PAIR).ids == theirs(*PAIR).input_ids
        assert find_vocabulary(each).fingerprint == ours.fingerprint
        assert transformers.AutoTokenizer.from_pretrained(each)(*PAIR).input_ids == (
            theirs(*PAIR).input_ids
        )


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("bpe", "roberta", {}),
        ("bpe", "roberta", {"add_prefix_space": True}),
        ("bpe", "bert", {"tokenizer_class": "RobertaTokenizerFast", "add_prefix_space": True}),
        (
            "bpe",
            "roberta",
            {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": True},
        ),
        ("bpe", "modernbert", {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True}),
        ("bpe", "modernbert", {"extra_special_tokens": ["<x>"], "split_special_tokens": True}),
        ("bpe", "deberta", {"add_prefix_space": True}),
        ("wordpiece", "bert", {"do_lower_case": False}),
        ("wordpiece", "bert", {"do_lower_case": True, "additional_special_tokens": ["<x>"]}),
        ("wordpiece", "distilbert", {"do_lower_case": True, "strip_accents": False}),
        ("wordpiece", "bert", {"tokenizer_class": "TokenizersBackend", "do_lower_case": False}),
        ("wordpiece", "mpnet", {"do_lower_case": False}),
        ("unigram", "xlm-roberta", {}),
        ("unigram", "xlm-roberta", {"add_prefix_space": False}),
        ("unigram", "camembert", {"additional_special_tokens": []}),
    ],
)
def test_the_settings_overrule_a_tokenizer_json_as_in_transformers(
    tmp_path, kind, family, settings
):
    tokenizer = defined(kind)
    tokenizer.add_tokens(["covid-19"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": family}, tokenizer_config=ROLES | settings)
    assert_same_ids(tmp_path)


@pytest.mark.parametrize("older", [True, False])
def test_tokens_added_beside_a_vocab_txt(tmp_path, older):
    (vocabulary := train_wordpiece(lambda: [TEXT], 120, lowercase=True)).write(tmp_path)
    added = {"covid-19": len(vocabulary), "<x>": len(vocabulary) + 1}
    if older:
        special = {"additional_special_tokens": ["<x>"]}
        write(tmp_path, added_tokens=added, special_tokens_map=special)
    else:
        listed = {"added_tokens_decoder": {n: {"content": text} for text, n in added.items()}}
        write(tmp_path, tokenizer_config=vocabulary.settings | listed)
    assert_same_ids(tmp_path)
    assert open_vocabulary(tmp_path / "vocab.txt").tokens[-2:] == tuple(added)


def test_bpe_dropout_is_off(tmp_path):
    tokenizer = defined("bpe")
    ids = tokenizer.encode(TEXT).ids
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert find_vocabulary(tmp_path).model_tokenizer().encode(TEXT).ids == ids


def test_our_families_need_no_transformers(tmp_path, monkeypatch):
    defined("unigram").save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    write(tmp_path, config={"model_type": "xlm-roberta"})
    assert find_vocabulary(tmp_path).special_ids["mask"] == 4
    write(tmp_path, config={"model_type": "albert"})
    with pytest.raises(InputError, match="install the 'hf' extra"):
        find_vocabulary(tmp_path)


@pytest.mark.parametrize(
    ("settings", "beside", "phrase"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, None, "the BertJapaneseTokenizer in"),
        ({"tokenizer_class": "KoBertTokenizer", "auto_map": {}}, None, "comes with the model"),
        ({"tokenizer_class": "PhobertTokenizer"}, "bpe.codes", "the PhobertTokenizer in"),
        ({}, "bpe.codes", "which has bpe.codes"),
        ({"tokenizer_class": "RobertaTokenizer"}, None, "is WordPiece, but transformers"),
        ({"tokenizer_class": "BertTokenizer"}, None, "is cased, but transformers would lower"),
    ],
)
def test_a_vocab_txt_that_is_not_plainly_berts_is_refused(tmp_path, settings, beside, phrase):
    train_wordpiece(lambda: [TEXT], 120, lowercase=False).write(tmp_path)
    write(tmp_path, tokenizer_config=settings, config={"model_type": "roberta"})
    if beside:
        (tmp_path / beside).write_text("a b 7\n")
    for source in (tmp_path, tmp_path / "vocab.txt"):
        with pytest.raises(InputError, match=phrase):
            open_vocabulary(source)


def test_every_command_names_both_sizes_if_the_embeddings_are_too_few(assets, refused, tmp_path):
    model = save(network("bert"), tmp_path / "model", assets / "phase1")
    write(model, added_tokens={"covid-19": 101})
    train, dev = write_task(tmp_path / "tasks" / "own", "classes")
    shards, out = ("--input_file", assets / "phase1"), ("--output_dir", tmp_path / "out")
    text = "train", "--dry_run", "--text", assets / "text.txt", *out
    for command in [
        ("finetune", model, "--train_file", train, "--eval_file", dev, *out),
        ("score", model, "--tasks", tmp_path / "tasks", *out),
        ("export", model, *out),
        ("evaluate", model, *shards),
        ("fill-mask", model, *shards),
        ("cache-teacher", model, *shards),
        (*text, "--init_checkpoint", model),
        (*text, "--teacher", model, "--config_file", assets / "exact.json"),
    ]:
        message = refused(*command)
        assert "has 102 tokens" in message and "vocab_size of 101" in message


def test_whole_weights_win_over_a_stale_index(tmp_path):
    network("bert", seed=1).save_pretrained(tmp_path, max_shard_size="10KB")
    network("bert", seed=2).save_pretrained(tmp_path / "new")
    (tmp_path / "new" / "model.safetensors").rename(tmp_path / "model.safetensors")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).get_input_embeddings()
    assert torch.equal(open_model(str(tmp_path)).weights["words.weight"], theirs.weight)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn])
@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_quantized_weights_are_refused_even_if_the_config_is_silent(tmp_path, family, dtype):
    path = save(network(family), tmp_path) / "model.safetensors"
    weights = {k: v.to(dtype) if "dense.w" in k else v.clone() for k, v in load_file(path).items()}
    save_file(weights, path)
    with pytest.raises(InputError, match="is quantized"):
        open_model(str(tmp_path)).model()


@pytest.mark.parametrize(
    ("family", "values", "phrase"),
    [
        ("bert", {"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ("mpnet", {"quantization_config": {"load_in_8bit": True}}, "is quantized"),
        ("roberta", {"is_causal": True}, "is_causal"),
        ("modernbert", {"is_causal": True}, "is_causal"),
        ("electra", {"is_causal": True}, "is_causal"),
        ("bert", {"sliding_window": 8}, "sliding_window 8"),
        ("bert", {"rope_scaling": {"type": "linear"}}, "rope_scaling"),
        ("modernbert", {"rope_parameters": {"full_attention": {"type": "yarn"}}}, "rope_type"),
    ],
)
def test_a_key_that_changes_the_maths_is_refused(family, values, phrase):
    with pytest.raises(InputError, match=phrase):
        parse_config({"model_type": family} | values, "config.json")
    assert parse_config({"model_type": family, "is_causal": False, "pruned_heads": {}}, "")


def test_sliding_window_overrules_local_attention():
    values = {"model_type": "modernbert", "local_attention": 128, "sliding_window": 4}
    theirs = transformers.ModernBertConfig.from_dict(dict(values))
    assert parse_config(values, "").window(1) == theirs.sliding_window == 4

"""Users' own tokenizers, against `AutoTokenizer`, and what `prepare` says of text that is lost."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import transformers
from conftest import WORDS, documents, prepare, write_documents
from families import network

from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import find_shards
from codistill.data.shards.tokens import Header, TokenStream
from codistill.data.tokenizer.finding import find_vocabulary, open_vocabulary
from codistill.errors import InputError
from codistill.eval.held_out import held_out_rows

SPECIAL = {"cls_token": "<a>", "sep_token": "<z>", "pad_token": "<_>", "mask_token": "<?>"}
ADDED = "covid-19"
TEXTS = [
    "\n".join(" ".join(paragraph) for paragraph in documents(60, seed=1)),  # Several passages.
    " ".join(documents(1, seed=2, sentences=500)[0]),  # One paragraph that must be cut.
    f"  Ban {ADDED} dor,  naïve café!\n\n жизнь. 東京は晴れ。 हिन्दी 🙂\tit's 3.14",
    "Lin",
]


def own_tokenizer(kind, folder):
    """Saved by transformers, with special tokens at the end and a word added after them."""
    model, trainer, splitter, decoder = {
        "wordpiece": ("WordPiece", "WordPieceTrainer", "BertPreTokenizer", "WordPiece"),
        "bpe": ("BPE", "BpeTrainer", "ByteLevel", "ByteLevel"),
        "unigram": ("Unigram", "UnigramTrainer", "Metaspace", "Metaspace"),
    }[kind]
    unknown = {} if kind == "bpe" else {"unk_token": "<u>"}
    of_model, of_trainer = (unknown, {}) if kind == "wordpiece" else ({}, unknown)
    tokenizer = tokenizers.Tokenizer(getattr(tokenizers.models, model)(**of_model))
    spacing = {"add_prefix_space": False} if kind == "bpe" else {}
    tokenizer.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)(**spacing)
    if kind == "unigram":
        tokenizer.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
    tokenizer.decoder = getattr(tokenizers.decoders, decoder)()
    settings = {"vocab_size": 70, "special_tokens": [*unknown.values()], **of_trainer}
    tokenizer.train_from_iterator(TEXTS[:2], getattr(tokenizers.trainers, trainer)(**settings))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.add_tokens([ADDED])
    frame = [(token, tokenizer.token_to_id(token)) for token in ("<a>", "<z>")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<a> $A <z>", pair="<a> $A <z> $B:1 <z>:1", special_tokens=frame
    )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL, **unknown)
    wrapped.backend_tokenizer.enable_truncation(8)
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture
def records(tmp_path):
    path = tmp_path / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


def stored_ids(folder):
    paths = [shard.path for shard in find_shards(str(folder)).training]
    stream = TokenStream(paths, [Header.read(path) for path in paths])
    return stream.read(np.array([0]), stream.size)[0].tolist()


def check_against_transformers(source, records, out):
    prepare(records, output_dir=out, tokenizer=source, shard_format="tokens", test_fraction=0)
    theirs, written = map(transformers.AutoTokenizer.from_pretrained, (source, out))
    assert stored_ids(out) == [token for text in TEXTS for token in theirs(text).input_ids]
    vocabulary, pair = find_vocabulary(out), (TEXTS[2], f"Lin {theirs.mask_token} dor")
    assert written(*pair).input_ids == theirs(*pair).input_ids
    assert vocabulary.model_tokenizer().encode(*pair).ids == theirs(*pair).input_ids
    for role, number in vocabulary.special_ids.items():
        assert getattr(theirs, f"{role}_token_id") == getattr(written, f"{role}_token_id") == number
    return theirs


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_ids_equal_those_of_transformers(kind, records, tmp_path):
    source = own_tokenizer(kind, tmp_path / "tokenizer")
    theirs = check_against_transformers(source, records, tmp_path / "out")
    assert theirs.convert_tokens_to_ids(ADDED) == len(theirs) - 1 in stored_ids(tmp_path / "out")
    assert open_vocabulary(source / "tokenizer.json") == open_vocabulary(str(source))


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
@pytest.mark.slow
def test_published_tokenizers(name, records, tmp_path):
    try:
        open_vocabulary(name)
    except InputError as error:
        pytest.skip(str(error))
    check_against_transformers(name, records, tmp_path / "out")


@pytest.mark.parametrize("shard_format", ["tokens", "pairs"])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_whole_words_are_masked_together(kind, shard_format, tmp_path):
    source, text = own_tokenizer(kind, tmp_path / "tokenizer"), tmp_path / "text.txt"
    options = {"shard_format": shard_format, "whole_word_masking": True, "dupe_factor": 1}
    out = prepare(
        write_documents(text, documents(60)),
        output_dir=tmp_path / "out",
        tokenizer=source,
        **options,
    )
    vocabulary = find_vocabulary(out)
    limits = Limits(len(vocabulary), 128, 2, vocabulary)
    rows = next(held_out_rows(find_shards(str(out)).training, limits, 999, 999))
    pieces = np.array(vocabulary.tokens)[rows.original_ids]
    letters = np.char.isalpha(np.char.lstrip(pieces, "#"))
    starts = np.char.startswith(pieces, "Ġ" if kind == "bpe" else "▁")
    starts = ~np.char.startswith(pieces, "##") if kind == "wordpiece" else starts
    inside = letters[:, 1:] & letters[:, :-1] & ~starts[:, 1:]
    inside &= (np.arange(1, pieces.shape[1]) < rows.lengths[:, None]) & (pieces[:, :-1] != "Ċ")
    inside &= ~np.char.startswith(pieces[:, 1:], "Ċ")
    masked = rows.labels >= 0
    assert (masked[:, 1:] == masked[:, :-1])[inside].all() and masked[:, 1:][inside].sum() > 100
    assert masked.sum() / rows.lengths.sum() == pytest.approx(0.15, abs=0.01)


def test_text_that_spells_a_special_token_stays_text(tmp_path):
    source, text = own_tokenizer("bpe", tmp_path / "tokenizer"), tmp_path / "text.txt"
    text.write_text("Ban <?> dor <z> lin <a> mur")
    ids = stored_ids(prepare(text, output_dir=tmp_path / "out", tokenizer=source))
    assert not set(ids[1:-1]) & set(find_vocabulary(source).special_ids.values())


def test_training_bpe_is_repeatable_and_loses_nothing(records, tmp_path):
    options = {"tokenizer_type": "bpe", "vocab_size": 330, "test_fraction": 0}
    first, second = (prepare(records, output_dir=tmp_path / name, **options) for name in "ab")
    assert {p.name: p.read_bytes() for p in first.iterdir()} == {
        p.name: p.read_bytes() for p in second.iterdir()
    }
    theirs = transformers.AutoTokenizer.from_pretrained(first)
    assert len(theirs) == 330
    assert theirs.decode(stored_ids(first)) == "".join(f"[CLS]{text}[SEP]" for text in TEXTS)


def test_a_new_wordpiece_vocabulary_loads_in_transformers(assets):
    theirs = transformers.AutoTokenizer.from_pretrained(assets / "phase1")
    ours = find_vocabulary(assets / "phase1").model_tokenizer()
    assert theirs(TEXTS[2]).input_ids == ours.encode(TEXTS[2]).ids


def test_a_word_added_beside_a_vocab_txt_keeps_its_id(assets, records, tmp_path):
    shutil.copy(assets / "phase1" / "vocab.txt", tmp_path)
    (tmp_path / "added_tokens.json").write_text(json.dumps({ADDED: 101}))
    options = {"vocab_file": tmp_path / "vocab.txt", "shard_format": "tokens", "test_fraction": 0}
    out = prepare(records, output_dir=tmp_path / "out", **options)
    assert 101 in stored_ids(out)
    assert transformers.AutoTokenizer.from_pretrained(out)(ADDED).input_ids[1:-1] == [101]


@pytest.mark.parametrize("shard_format", ["tokens", "pairs"])
@pytest.mark.parametrize("beside", [True, False])
def test_every_command_checks_the_tokenizer(assets, refused, tmp_path, shard_format, beside):
    """The model has only a tokenizer.json, and the shards another vocabulary of the same size."""
    tokens = list(find_vocabulary(assets / "phase1").tokens)
    network("bert").save_pretrained(model := tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(assets / "phase1").save_pretrained(model)
    (model / "vocab.txt").unlink(missing_ok=True)
    (tmp_path / "other.txt").write_text("\n".join([*tokens[:-2], tokens[-1], tokens[-2]]))
    options = {"vocab_file": tmp_path / "other.txt", "shard_format": shard_format}
    options |= {"max_seq_length": 24, "test_fraction": 0.2}
    shards = prepare(assets / "text.txt", output_dir=tmp_path / "shards", **options)
    if not beside:  # Then only the shards' own record of their tokenizer can tell.
        (shards / "vocab.txt").unlink()
    train = "train", "--dry_run", "--output_dir", tmp_path / "run"
    commands = [
        (*train, "--init_checkpoint", model),
        (*train, "--teacher", model, "--config_file", assets / "exact.json"),
        ("evaluate", model),
        ("fill-mask", model),
        *[("cache-teacher", model)] * (shard_format == "pairs"),
    ]
    for command in commands:
        cause = "another vocabulary" if beside else "another tokenizer"
        assert cause in refused(*command, "--input_file", shards)


def test_tokenizers_that_cannot_serve(records, refused, tmp_path):
    def message(source, *flags):
        return refused(
            "prepare", records, "--output_dir", tmp_path / "o", "--tokenizer", source, *flags
        )

    source = own_tokenizer("bpe", tmp_path / "tokenizer")
    assert "decides its own casing" in message(source, "--do_lower_case")
    assert "holds no tokenizer" in message(tmp_path)
    (source / "tokenizer_config.json").unlink()
    assert "has no pad_token, mask_token" in message(source)
    (source / "tokenizer.json").write_text('{"model": ')
    assert "tokenizer.json is not a tokenizer.json" in message(source)


@pytest.mark.parametrize(
    ("sentence", "notice"),
    [
        ("ภาษาไทยไม่เว้นวรรคระหว่างคำ" * 5, "of the text becomes [UNK]"),
        ("कुल मिलाकर कल फूल खिले। हँस कर हंस उड़ गया।", "strips accents, vowel signs"),
        ("かきとがきはちがう。パンとバンもちがう。", "strips accents, vowel signs"),
    ],
)
def test_lost_text_gets_a_notice_and_bpe_and_the_default_keep_it(
    sentence, notice, tmp_path, capsys
):
    text = write_documents(tmp_path / "text.txt", [[sentence, f"{sentence} {n}"] for n in range(9)])
    prepare(text, output_dir=tmp_path / "wordpiece", vocab_size=100, do_lower_case=True)
    said = capsys.readouterr()
    assert notice in said.err and "of the tokens are unknown" in said.out
    prepare(text, output_dir=tmp_path / "bpe", vocab_size=270, tokenizer_type="bpe")
    assert notice not in capsys.readouterr().err
    vocabulary = find_vocabulary(prepare(text, output_dir=tmp_path / "default"))
    assert notice not in capsys.readouterr().err
    ids = vocabulary.text_tokenizer().encode(sentence).ids
    assert vocabulary.decode(ids).replace(" ", "") == sentence.replace(" ", "")


def test_one_capital_word_does_not_make_a_vocabulary_cased(assets, tmp_path, caplog):
    tokens = [*find_vocabulary(assets / "phase1").tokens, *(f"{word}x" for word in WORDS), "NATO"]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens))
    assert find_vocabulary(tmp_path).lowercase and "NATO" in caplog.text
    (tmp_path / "vocab.txt").write_text("\n".join([*tokens, "N"]))
    assert not find_vocabulary(tmp_path).lowercase

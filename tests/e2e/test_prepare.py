import gzip
import json
import random
import subprocess
import sys
from array import array
from unittest.mock import patch

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import transformers
from conftest import documents, prepare, write_documents
from hypothesis import given
from hypothesis import strategies as st

from codistill.data.prepare import examples, plan, workers
from codistill.data.prepare import run as preparing
from codistill.data.prepare.config import PrepareConfig
from codistill.data.rows import concatenate
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, find_shards
from codistill.data.tokenizer import words
from codistill.data.tokenizer.classes import wordpiece
from codistill.data.tokenizer.finding import open_vocabulary
from codistill.data.tokenizer.vocabulary import SPECIAL_TOKENS

PAD, UNK, CLS, SEP, MASK = range(5)


def read(shards):
    return concatenate(list(Reader(shards, Limits(1 << 20, 512, 2)).in_order()))


def segments(rows):
    for tokens, length in zip(rows.original_ids.tolist(), rows.lengths, strict=True):
        middle = tokens.index(SEP)
        assert tokens[0] == CLS and tokens[length - 1] == SEP and 1 < middle < length - 2
        yield tokens[1:middle], tokens[middle + 1 : length - 1]


def counting_text(folder, document_count, sentences):
    """Every word is new and has the next id, so a token tells where in the text it stood."""
    words = iter(f"w{n}" for n in range(document_count * sentences * 5))
    texts = [
        [" ".join(next(words) for _ in range(5)) for _ in range(sentences)]
        for _ in range(document_count)
    ]
    tokens = [*SPECIAL_TOKENS.values(), *" ".join(map(" ".join, texts)).split()]
    (folder / "words.txt").write_text("\n".join(tokens))
    return write_documents(folder / "text.txt", texts), folder / "words.txt"


@pytest.mark.parametrize(("document_count", "sentences"), [(60, 40), (1, 2400)])
def test_pairs_are_labelled_truly(tmp_path, document_count, sentences):
    text, vocab = counting_text(tmp_path, document_count, sentences)
    out = prepare(text, output_dir=tmp_path / "out", vocab_file=vocab, max_seq_length=32)
    splits = find_shards(str(out))
    training, test = read(splits.training), read(splits.test)
    for (first, second), label in zip(
        segments(training), training.next_sentence_labels, strict=True
    ):
        assert set(np.diff(first)) | set(np.diff(second)) <= {1}
        assert label == (second[0] != first[-1] + 1)
        if document_count > 1:
            assert label == ((first[0] - 5) // 200 != (second[0] - 5) // 200)
    assert training.next_sentence_labels.mean() == pytest.approx(0.5, abs=0.06)
    seen, held_out = (set(rows.original_ids.flat) - {PAD, CLS, SEP} for rows in (training, test))
    assert held_out and not seen & held_out
    assert len(seen | held_out) > 0.97 * document_count * sentences * 5


def test_shards_have_the_classic_layout_and_masks(tmp_path):
    text = write_documents(tmp_path / "text.txt", documents(300, sentences=20))
    sizes = {"max_seq_length": 64, "max_predictions_per_seq": 11, "masked_lm_prob": 0.2}
    out = prepare(text, output_dir=tmp_path / "out", vocab_size=300, dupe_factor=3, **sizes)
    assert len(list(out.glob("*training*.hdf5"))) == 3
    with h5py.File(out / "corpus_training_0.hdf5") as shard:
        assert {name: (data.dtype, data.shape[1:]) for name, data in shard.items()} == {
            "input_ids": (np.int32, (64,)),
            "input_mask": (np.int8, (64,)),
            "segment_ids": (np.int8, (64,)),
            "masked_lm_positions": (np.int32, (11,)),
            "masked_lm_ids": (np.int32, (11,)),
            "next_sentence_labels": (np.int8, ()),
        }
        ids, real, segment, positions, targets = (
            shard[name][:]
            for name in "input_ids input_mask segment_ids masked_lm_positions masked_lm_ids".split()  # noqa: SIM905
        )
    used = positions > 0
    assert (used.sum(1) == np.clip(np.rint(real.sum(1) * 0.2), 1, 11)).all()
    assert (np.diff(positions)[used[:, 1:]] > 0).all() and targets[used].min() > MASK
    assert (segment == real * ((ids == SEP).cumsum(1) - (ids == SEP) > 0)).all()
    shown = np.take_along_axis(ids, positions, 1)[used]
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == targets[used]).mean() == pytest.approx(0.1, abs=0.015)
    assert (ids == MASK).sum() == (shown == MASK).sum()


def test_short_seq_prob_shortens_rows(tmp_path):
    text = write_documents(tmp_path / "text.txt", documents(20, sentences=150))
    full = {}
    for chance in (0, 0.9):
        out = prepare(
            text, output_dir=tmp_path / str(chance), vocab_size=200, short_seq_prob=chance
        )
        full[chance] = (read(find_shards(str(out)).training).lengths == 128).mean()
    assert full[0] > 0.8 and full[0.9] < 0.2


def test_whole_words_are_masked_together(tmp_path):
    text = write_documents(tmp_path / "text.txt", documents(40))
    out = prepare(text, output_dir=tmp_path / "out", vocab_size=60, whole_word_masking=True)
    rows, tokens = read(find_shards(str(out)).training), open_vocabulary(out / "vocab.txt").tokens
    continues = np.array([token.startswith("##") for token in tokens])[rows.original_ids][:, 1:]
    continues &= rows.original_ids[:, :-1] > MASK
    masked = rows.labels >= 0
    assert (masked[:, 1:] == masked[:, :-1])[continues].all() and masked[:, 1:][continues].any()
    assert masked.sum() / rows.lengths.sum() == pytest.approx(0.15, abs=0.01)


def test_one_seed_gives_the_same_files_on_any_number_of_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(workers, "BYTES_FOR_A_WORKER", 1)
    text = write_documents(tmp_path / "text.txt", documents(200))

    def files(name, **options):
        out = prepare(text, output_dir=tmp_path / name, vocab_size=110, dupe_factor=1, **options)
        return {path.name: path.read_bytes() for path in out.iterdir()}

    first = files("a", num_workers=1)
    assert len(first) > 5
    assert files("b", num_workers=2) == first == files("c", num_workers=1)
    assert files("d", seed=1)["corpus_training_0.hdf5"] != first["corpus_training_0.hdf5"]


def test_the_default_vocabulary_grows_with_the_text():
    sizes = {100: 512, 300_000: 2048, 63_000_000: 8192, 2 * 10**9: 32768, 10**13: 32768}
    assert {size: plan.default_vocab_size(size) for size in sizes} == sizes


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_with_no_size_the_vocabulary_suits_the_decompressed_text(tmp_path, kind):
    rng = random.Random(0)
    lines = [" ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(9)) for _ in range(6000)]
    (plain := tmp_path / "a.txt").write_text("\n".join(lines))
    (packed := tmp_path / "a.gz").write_bytes(gzip.compress(plain.read_bytes()))
    how = {"tokenizer_type": kind, "shard_format": "tokens"}
    first, second = (
        open_vocabulary(prepare(text, output_dir=tmp_path / text.suffix[1:], **how))
        for text in (plain, packed)
    )
    assert len(first) == 2048 and first.tokens == second.tokens
    config = PrepareConfig(text=(plain,), output_dir=tmp_path / "small", **how)
    assert preparing.prepare(config, max_vocab_size=600).vocab_size == 600


def test_the_default_vocabulary_holds_a_large_alphabet(tmp_path):
    rng, letters = random.Random(0), [chr(0x4E00 + n) for n in range(1500)]
    text = tmp_path / "text.txt"
    text.write_text("\n".join("".join(rng.choices(letters, k=30)) for _ in range(1000)), "utf-8")
    out = prepare(text, output_dir=tmp_path / "out", shard_format="tokens")
    assert set(letters) <= set(open_vocabulary(out).tokens)


@pytest.mark.parametrize(
    ("options", "suffix"),
    [
        ({}, ".tok"),
        ({"max_seq_length": 32}, ".tok"),
        ({"dupe_factor": 1}, ".hdf5"),
        ({"vocab_size": 99}, ".hdf5"),
        ({"vocab_size": 300, "tokenizer_type": "bpe"}, ".tok"),
    ],
)
def test_the_default_format_is_kept_for_more_text(tmp_path, assets, capsys, options, suffix):
    first = prepare(assets / "text.txt", output_dir=tmp_path / "first", **options)
    second = prepare(assets / "text.txt", output_dir=tmp_path / "second", tokenizer=first)
    assert {path.suffix for out in (first, second) for path in out.glob("corpus*")} == {suffix}
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("a.txt", {"dupe_factor": 5}, "token shards"),
        ("a.txt", {"short_seq_prob": 0}, "token shards"),
        ("a.txt", {"max_predictions_per_seq": 3}, "token shards"),
        ("a.txt", {"vocab_size": 64}, "--tokenizer gives the tokenizer, with 101 tokens"),
        ("a.txt", {"tokenizer_type": "bpe"}, "--tokenizer gives the tokenizer"),
        ("a.txt", {"vocab_file": "other.txt"}, "only without --tokenizer"),
        ("a.txt", {"text_key": "body"}, "plain text"),
        ("a.txt", {"recipe": "fast"}, "no [prepare] table"),
        ("a.jsonl", {"text_layout": "wrapped"}, "a record's lines"),
        ("a.parquet", {"encoding": "cp1251"}, "always UTF-8"),
        ("a.parquet", {"encoding_errors": "replace"}, "always UTF-8"),
        ("a.jsonl", {"text_key": "TEXT", "encoding": "ascii"}, None),
        ("a.txt", {"recipe": "distil", "text_layout": "wrapped", "num_workers": 1}, None),
    ],
)
def test_a_flag_with_no_effect_is_named(
    tmp_path, assets, capsys, monkeypatch, name, options, reason
):
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    records = [{"text": " ".join(document)} for document in documents(20)]
    write_documents(tmp_path / "a.txt", documents(20))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    how = {"tokenizer": assets / "phase1", "shard_format": "tokens"}
    capsys.readouterr()
    prepare(tmp_path / name, output_dir=tmp_path / "out", **how, **options)
    notices = [line for line in capsys.readouterr().err.splitlines() if "no effect" in line]
    assert len(notices) == bool(reason)
    assert all(f"--{next(iter(options))}" in line and reason in line for line in notices)


def test_repeated_text_is_not_held_out(tmp_path):
    text, vocab = counting_text(tmp_path, 100, 10)
    originals = [document.split("\n") for document in text.read_text().strip().split("\n\n")]
    write_documents(text, originals + originals[:30] + [each[3:6] for each in originals])
    out = prepare(text, output_dir=tmp_path / "out", vocab_file=vocab, test_fraction=0.2)
    training, test = (set(read(split).original_ids.flat) for split in find_shards(str(out)))
    assert training & test == {PAD, CLS, SEP} and len(test) > 300


def test_both_phases_hold_out_the_same_text(tmp_path):
    text, vocab = counting_text(tmp_path, 100, 20)
    short, long = (
        find_shards(
            str(prepare(text, output_dir=tmp_path / f"{n}", vocab_file=vocab, max_seq_length=n))
        )
        for n in (16, 64)
    )
    shared = set(read(long.training).original_ids.flat) & set(read(short.test).original_ids.flat)
    assert shared == {PAD, CLS, SEP}


@pytest.mark.slow
def test_memory_stays_flat_when_the_text_grows_tenfold(tmp_path, assets):
    script = (
        "import sys; from codistill.cli import main; main(sys.argv[1:]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    peaks = []
    for count in (1, 10):
        text = write_documents(tmp_path / f"{count}.txt", documents(100 * count, sentences=520))
        command = [sys.executable, "-c", script, "prepare", text, "--vocab_size=200"]
        command += [f"--output_dir={tmp_path}/{count}", "--dupe_factor=1", "--num_workers=1"]
        peaks.append(int(subprocess.check_output(command).split()[-1]))
    assert peaks[1] < 1.25 * peaks[0]


def test_too_little_text_is_refused_and_leaves_nothing(tmp_path, refused):
    text = write_documents(tmp_path / "text.txt", documents(1, sentences=3))
    message = refused("prepare", text, "--output_dir", tmp_path / "out", "--vocab_size", 100)
    assert "too little text" in message and "text.txt" in message
    assert not any((tmp_path / "out").iterdir())


def test_a_tokenizer_in_the_output_folder_is_left_as_it_is(tmp_path, assets, refused):
    settings, vocab = tmp_path / "tokenizer_config.json", tmp_path / "vocab.txt"
    settings.write_text('{"theirs": 1}')
    command = "prepare", assets / "text.txt", "--output_dir", tmp_path, "--vocab_size=99"
    assert "tokenizer_config.json already exists" in refused(*command)
    vocab.write_bytes((assets / "phase1" / "vocab.txt").read_bytes())
    prepare(assets / "text.txt", output_dir=tmp_path, vocab_file=vocab)
    assert settings.read_text() == '{"theirs": 1}' and find_shards(str(tmp_path)).training


def test_existing_shards_and_bad_vocabularies_are_refused(tmp_path, assets, refused):
    text, vocab = assets / "text.txt", tmp_path / "vocab.txt"
    assert "exists" in refused(
        "prepare", text, "--output_dir", assets / "phase1", "--vocab_size=99"
    )
    command = "prepare", text, "--output_dir", tmp_path / "out"
    vocab.write_text("[PAD]\n[UNK]\nword\n")
    assert "lacks [CLS], [SEP], [MASK]" in refused(*command, "--vocab_file", vocab)
    vocab.write_text("\n".join([*SPECIAL_TOKENS.values(), "", "word"]))
    assert "line 6 is blank" in refused(*command, "--vocab_file", vocab)


@pytest.mark.parametrize("name", ["uncased", "cased", "multilingual-cased"])
def test_a_bare_vocabulary_tokenises_as_its_model_does(tmp_path, name):
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(f"google-bert/bert-base-{name}")
    except OSError as error:
        pytest.skip(str(error))
    ids = theirs.get_vocab()
    (tmp_path / "vocab.txt").write_text("\r\n".join(sorted(ids, key=ids.get)), "utf-8-sig")
    text = "Émile's naïve CAFÉ in 北京大学, unbelievably! Straße, cafe\u0301, Ελλάδα, 한국어."
    ours = open_vocabulary(tmp_path / "vocab.txt").model_tokenizer()
    assert ours.encode(text).ids == theirs(text)["input_ids"]


@pytest.mark.parametrize(
    "setting", [{}, {"strip_accents": False}, {"tokenize_chinese_chars": False}]
)
def test_a_tokenizers_settings_are_obeyed_and_passed_on(tmp_path, setting):
    tokens = [*SPECIAL_TOKENS.values(), "cafe", "café", "北", "京", "北京"]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), "utf-8")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True} | setting))
    expected = transformers.BertTokenizer.from_pretrained(tmp_path)("CAFÉ 北京")["input_ids"]
    (tmp_path / "copy").mkdir()
    open_vocabulary(tmp_path / "vocab.txt").write(tmp_path / "copy")
    ours = open_vocabulary(tmp_path / "copy" / "vocab.txt").model_tokenizer()
    assert ours.encode("CAFÉ 北京").ids == expected


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "answerdotai/ModernBERT-base"])
@pytest.mark.first_case
def test_remembered_words_give_a_byte_level_tokenizers_own_ids(hub, name):
    vocabulary, rng = open_vocabulary(hub(name)), random.Random(0)
    marks = [*" " * 6, *"\n\n\t\r\x1c\x85\u00a0\u2000\u3000\u0301!'.1中é", "'s", "the", "[unused1]"]
    texts = ["".join(rng.choices(marks, k=rng.randrange(30))) for _ in range(3000)]
    expected = [array("i", each.ids) for each in vocabulary.text_tokenizer().encode_batch(texts)]
    assert words._splitter(vocabulary) and words.WordCache(vocabulary).encode(texts) == expected


@given(st.lists(st.text("abAΣθé\u0301 \t\u00a0\x1c中.'#", max_size=20)), st.booleans())
def test_remembered_words_give_the_tokenizers_own_ids(sentences, lowercase):
    letters = [*"abAΣθ\u03c3ςeé\u0301中.'#"]
    pieces = *SPECIAL_TOKENS.values(), *letters, "ab", *(f"##{letter}" for letter in letters)
    vocabulary = wordpiece(pieces, do_lower_case=lowercase)
    expected = [array("i", vocabulary.text_tokenizer().encode(text).ids) for text in sentences]
    cache = words.WordCache(vocabulary)
    assert cache.encode(sentences) == cache.encode(sentences) == expected
    with patch.object(words, "_MOST_CHARACTERS", 3):
        assert [cache.encode([sentence])[0] for sentence in sentences] == expected

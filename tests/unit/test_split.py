"""The held-out text is decided by the text alone."""

import json
import random
from itertools import groupby

import pytest
from conftest import prepare, write_documents
from hypothesis import given
from hypothesis import strategies as st

from codistill.data.prepare import split
from codistill.data.prepare.spool import read_spool, write_spool
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import find_shards
from codistill.data.text.documents import Document
from codistill.data.tokenizer.finding import open_vocabulary
from codistill.data.tokenizer.vocabulary import SPECIAL_TOKENS
from codistill.eval.held_out import held_out_rows


def numbered(documents, lines):
    """No word occurs twice."""
    return [
        [" ".join(f"d{n}l{line}word{word}" for word in range(8)) + "." for line in range(lines)]
        for n in range(documents)
    ]


def passages(texts):
    measured = split.measure(Document(iter(text), "sentences") for text in texts)
    return split.passages((Document(iter(text), "sentences") for text in texts), measured)


def held_out(tmp_path, texts, fraction=0.02):
    """The held-out lines, and their share of the text."""
    index = write_spool(split.with_lots(passages(texts)), spool := tmp_path / "spool", 0)
    test, training = split.hold_out(index, fraction)
    assert len(test) + len(training) == len(index)
    lines = {line for each in read_spool(spool, test) for line in each.text.split("\n") if line}
    return lines, test["size"].sum() / index["size"].sum()


def words_by_split(folder):
    vocabulary = open_vocabulary(folder)
    limits = Limits(len(vocabulary), 512, 2, vocabulary)
    for shards in find_shards(str(folder)):
        rows = held_out_rows(shards, limits, 10**9, 4096)
        ids = {token for batch in rows for token in batch.original_ids.flat}
        yield {vocabulary.tokens[token] for token in ids if token > 5}


def write_vocabulary(path, texts):
    words = dict.fromkeys(" ".join(map(" ".join, texts)).replace(".", "").split())
    path.write_text("\n".join([*SPECIAL_TOKENS.values(), ".", *words]))
    return path


@pytest.mark.parametrize(
    ("documents", "lines"), [(150, 6), (12, 200), (2, 600), (1, 1500), (1, 30)]
)
def test_every_format_seed_and_order_has_one_split(tmp_path, documents, lines):
    texts = numbered(documents, lines)
    how = {"vocab_file": write_vocabulary(tmp_path / "words", texts), "test_fraction": 0.1}
    plain = write_documents(tmp_path / "a.txt", texts)
    records = (json.dumps({"text": "\n\n".join(text)}) for text in reversed(texts))
    (tmp_path / "b.jsonl").write_text("\n".join(records))
    tokens = prepare(plain, output_dir=tmp_path / "tokens", shard_format="tokens", **how)
    how |= {"shard_format": "pairs", "dupe_factor": 1, "seed": 7, "num_workers": 1}
    pairs = prepare(tmp_path / "b.jsonl", output_dir=tmp_path / "pairs", **how)
    (training, test), (pair_training, pair_test) = words_by_split(tokens), words_by_split(pairs)
    assert not training & test and len(training | test) == documents * lines * 8
    assert pair_training <= training and pair_test <= test
    assert len(pair_test) > 0.8 * len(test) > 0  # Long pairs are trimmed.


def test_documents_are_held_out_whole_and_keep_their_side_as_text_is_added(tmp_path):
    texts = numbered(600, 3) + [[s.replace("d", "e") for s in text] for text in numbered(60, 200)]
    lines, _ = held_out(tmp_path, texts, 0.1)
    sides = [{line in lines for line in text} for text in texts]
    assert all(len(side) == 1 for side in sides) and {True} in sides[600:]
    more = [[f"More {line.replace('word', 'term')}" for line in text] for text in texts]
    after, _ = held_out(tmp_path, more + texts, 0.1)
    assert {line for line in after if not line.startswith("More")} == lines


@pytest.mark.parametrize(
    ("documents", "lines", "most"),
    [
        (3000, 2, 0.03),
        (50, 10, 0.05),
        (12, 100, 0.2),
        (5, 3000, 0.04),
        (1, 20_000, 0.04),
        (1, 300, 0.08),
        (1, 20, 0.34),
        (4, 1, 0.34),
    ],
)
def test_a_fair_share_is_held_out_of_any_corpus(tmp_path, documents, lines, most):
    assert 0.01 <= held_out(tmp_path, numbered(documents, lines))[1] <= most


def test_one_endless_line_has_held_out_text(tmp_path):
    text = " ".join(numbered(1, 3000)[0])
    for line in (text, text.replace(".", "")):
        assert 0.01 <= held_out(tmp_path, [[line]])[1] <= 0.05


def test_no_more_than_the_limit_is_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "MAX_HELD_OUT_BYTES", 2000)
    lines, _ = held_out(tmp_path, numbered(3000, 2), 0.5)
    assert 1700 < sum(map(len, lines)) <= 2000


def test_a_much_copied_document_does_not_fill_the_held_out_text(tmp_path):
    texts = numbered(300, 2)
    lines, _ = held_out(tmp_path, texts)
    copied = next(text for text in texts if text[0] in lines)
    lines, share = held_out(tmp_path, texts + [copied] * 100)
    assert copied[0] not in lines and 0.01 <= share <= 0.04


def test_an_edit_leaves_the_rest_of_a_book_on_its_side(tmp_path):
    (book,) = numbered(1, 20_000)
    before, after = (held_out(tmp_path, [text], 0.1)[0] for text in (book, book[7:]))
    assert len(before ^ after) < 0.1 * len(before)


def test_lines_that_recur_in_training_are_not_held_out(tmp_path):
    (lines,) = texts = numbered(1, 1500)
    again = random.Random(0).sample(lines, 500)
    text = write_documents(tmp_path / "a.txt", [lines + again])
    how = {"vocab_file": write_vocabulary(tmp_path / "words", texts), "test_fraction": 0.2}
    out = prepare(text, output_dir=tmp_path / "out", shard_format="tokens", **how)
    training, test = words_by_split(out)
    assert len(test) > 500 and not training & test


@given(st.lists(st.lists(st.text("ab. \n", min_size=1, max_size=90), min_size=1), max_size=6))
def test_passages_add_up_to_their_documents(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(split, "PASSAGE_CHARACTERS", 6)
        parts = list(passages(texts))
    runs = groupby(parts, lambda part: part.document)
    assert ["".join(part.text for part in run) for _, run in runs] == list(map("\n".join, texts))

"""The variations that a student sees in place of rows that it has seen before."""

import numpy as np
import pytest
import torch
from conftest import documents
from scipy.spatial.distance import cdist

from codistill.data.loader import Request
from codistill.data.tokenizer.finding import open_vocabulary
from codistill.finetuning.rows import TokenRow
from codistill.finetuning.samples import TaskSamples
from codistill.finetuning.variation import Variation, nearest_rows

TEXTS = [sentence for document in documents(5) for sentence in document]


@pytest.fixture(scope="module")
def vocabulary(assets):
    return open_vocabulary(assets / "phase1" / "vocab.txt")


def varied(vocabulary, texts, labels=()):
    encoded = vocabulary.model_tokenizer().encode_batch(texts)
    rows = [TokenRow(each.ids, each.type_ids) for each in encoded]
    rows[: len(labels)] = [rows[at]._replace(label=label) for at, label in enumerate(labels)]
    samples = TaskSamples([[row] for row in rows])
    table = torch.randn(len(vocabulary), 8, generator=torch.Generator().manual_seed(0))
    samples.variation = Variation(samples.ids, samples.lengths.max(), vocabulary, table)
    read = samples.read(Request(0, 0, 10 * len(rows)))
    found = [
        ids[:length].tolist() for ids, length in zip(read.input_ids, read.lengths, strict=True)
    ]
    return rows, read, found


def test_neighbours_are_the_nearest_by_cosine():
    table = np.random.default_rng(0).normal(3, size=(200, 16))
    distances = cdist(*[table - table.mean(0)] * 2, "cosine")[:50]
    found = np.take_along_axis(distances, nearest_rows(torch.from_numpy(table), 50, 5), 1)
    assert found == pytest.approx(np.sort(distances)[:, 1:6], abs=5e-3)


@pytest.mark.parametrize("pairs", [False, True])
def test_rows_are_new_but_well_formed(vocabulary, pairs):
    rows, read, found = varied(vocabulary, [(text, TEXTS[0]) if pairs else text for text in TEXTS])
    assert len(set(map(tuple, found))) > 0.8 * len(found)
    assert read.lengths.max() <= max(len(row.ids) for row in rows)
    cls, sep = (vocabulary.special_ids[role] for role in ("cls", "sep"))
    for ids, segments in zip(found, read.segment_ids, strict=True):
        assert [n for n in ids if n in vocabulary.reserved_ids] == [cls, sep, *[sep] * pairs]
        assert (ids[0], ids[-1]) == (cls, sep)
        assert segments.sum() == len(ids) - 1 - ids.index(sep)


def test_a_label_stays_only_with_the_row_that_it_was_given_for(vocabulary):
    rows, read, found = varied(vocabulary, TEXTS, labels=[1] * 20)
    kept = [(n, ids) for n, ids in zip(read.next_sentence_labels, found, strict=True) if n >= 0]
    assert 70 < len(kept) < 130
    assert all(n < 20 and ids == rows[n].ids for n, ids in kept)

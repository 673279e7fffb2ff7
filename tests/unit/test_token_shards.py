"""Token shards: what they store, and the samples that are cut from them."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same_rows

from codistill.data.loader import Request
from codistill.data.mixture import Mixture
from codistill.data.rows import concatenate
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.tokens import Header, write_shard
from codistill.data.tokenizer.classes import wordpiece
from codistill.data.tokenizer.vocabulary import SPECIAL_TOKENS
from codistill.data.windows import TokenSamples, _shuffled
from codistill.errors import InputError

VOCABULARY = wordpiece((*SPECIAL_TOKENS.values(), *map(str, range(5, 20_000))), do_lower_case=True)
LIMITS = Limits(len(VOCABULARY), 64, None, VOCABULARY)
CLS, SEP, MASK = 2, 3, 4


def shard(path, sizes, first=5):
    """Documents of these sizes. Tokens count up, so each tells where it came from."""
    documents = np.split(first + np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    usual = {"max_seq_length": 16, "masked_lm_prob": 0.15, "whole_word_masking": False}
    header = Header(tokenizer=VOCABULARY.fingerprint, dtype="<u2", cls_id=CLS, sep_id=SEP, **usual)
    write_shard(path, header, (np.array([CLS, *each, SEP]) for each in documents))
    return path


def opened(*paths, limits=LIMITS, **options):
    return TokenSamples(paths, [Header.read(path) for path in paths], limits, **options)


def texts(rows):
    return [ids[1 : n - 1].tolist() for ids, n in zip(rows.original_ids, rows.lengths, strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tokens")


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(count, key):
    places = np.arange(count, dtype=np.uint64)
    assert sorted(_shuffled(places, count, np.full(count, key, np.uint64))) == list(range(count))


def test_neighbours_in_the_shuffle_are_unrelated():
    places = np.arange(10_000, dtype=np.uint64)
    order, other = (_shuffled(places, 10_000, places * 0 + key).astype(float) for key in (1, 2))
    for a, b in ((order[1:], order[:-1]), (order, other), (order, places)):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.04


SIZES = st.lists(st.integers(1, 70), min_size=1, max_size=12)


@given(SIZES, SIZES, st.integers(5, 64), st.integers(0, 3))
def test_an_epoch_has_each_token_once_and_no_row_crosses_a_document(folder, a, b, length, epoch):
    paths = shard(folder / "a.tok", a), shard(folder / "b.tok", b, first=5 + sum(a))
    samples = opened(*paths, length=length)
    document_of = np.repeat(np.arange(len(a + b)), a + b)
    seen, count = Counter(), samples.samples_per_epoch
    for number in range(epoch * count, (epoch + 1) * count):
        rows = samples.read(Request(7, number, 1))
        assert rows.lengths.min() >= 3 and rows.lengths.sum() <= length
        assert (rows.input_ids[:, 0] == CLS).all()
        assert (rows.input_ids[np.arange(rows.size), rows.lengths - 1] == SEP).all()
        for text in texts(rows):
            assert text == list(range(text[0], text[-1] + 1))
            assert len(set(document_of[np.array(text) - 5])) == 1
            seen.update(text)
    samples.close()
    assert set(seen.values()) == {1} and len(document_of) - len(seen) < length - 2


@given(SIZES, st.integers(5, 64), st.integers(1, 9))
def test_held_out_rows_cover_the_stream_in_order(folder, sizes, length, batch_size):
    samples = opened(shard(folder / "a.tok", sizes), length=length)
    rows = concatenate(list(samples.in_order(10_000, batch_size)))
    assert [token for text in texts(rows) for token in text] == list(range(5, 5 + sum(sizes)))
    assert_same_rows(rows, concatenate(list(samples.in_order(10_000, 1))))


def test_a_batch_depends_only_on_the_seed_and_its_samples(tmp_path):
    a, b = shard(tmp_path / "a.tok", [3, 90, 7] * 5), shard(tmp_path / "b.tok", [40] * 4, 1000)
    for source in (opened(a), Mixture([opened(a), opened(b)], [3, 1])):
        whole = source.read(Request(1, 30, 24))
        parts = concatenate([source.read(Request(1, 30, 24, part, 4)) for part in range(4)])

        def unordered(rows):
            both = zip(rows.input_ids, rows.labels, rows.lengths, strict=True)
            return sorted((*ids[:n], *labels[:n]) for ids, labels, n in both)

        assert unordered(whole) == unordered(parts) != unordered(source.read(Request(2, 30, 24)))


def test_epochs_cut_the_stream_at_other_places(tmp_path):
    samples = opened(shard(tmp_path / "a.tok", [998]))
    count = samples.samples_per_epoch
    epochs = (texts(samples.read(Request(0, n * count, count))) for n in range(6))
    assert len({frozenset(text[0] for text in epoch) for epoch in epochs}) == 6


@pytest.mark.parametrize("size", [2, 500])
@pytest.mark.parametrize("rate", [0.15, 0.4])
def test_the_masking_rate_holds_in_short_documents_and_in_long(tmp_path, size, rate):
    samples = opened(shard(tmp_path / "a.tok", [size] * 30), length=64, masked_lm_prob=rate)
    rows = samples.read(Request(0, 0, 1500))
    masked = rows.labels >= 0
    assert masked.sum() / (rows.lengths - 2).sum() == pytest.approx(rate, abs=0.006)
    assert (rows.input_ids[masked] == MASK).mean() == pytest.approx(0.8, abs=0.015)
    assert rows.labels[masked].min() >= 5


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=5), st.integers(0, 10**12))
def test_a_mixture_keeps_to_its_weights_at_every_sample(weights, samples):
    mixture = Mixture([None] * len(weights), weights)
    now, following = (np.array(mixture.counts(n)) for n in (samples, samples + 1))
    assert sorted(following - now) == [0] * (len(weights) - 1) + [1]
    assert np.abs(now - samples * np.array(weights) / sum(weights)).max() < len(weights)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda data: data[:-2], "bytes, not"),
        (lambda data: b"", "is not a token shard"),
        (lambda data: b"\xff" * len(data), "is not a token shard"),
        (lambda data: data.replace(b'"format": 1', b'"format": 2'), "a newer codistill"),
        (lambda data: data.replace(b'"20000:', b'"19999:'), "another tokenizer"),
        (lambda data: data[:600] + b"\xff\xff" + data[602:], "outside the model's vocab_size"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, phrase):
    path = shard(tmp_path / "a.tok", [100])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=phrase) as error:
        list(opened(path).in_order(100, 4))
    assert str(tmp_path) in str(error.value)


def test_a_shard_that_changes_during_the_job_is_refused(tmp_path):
    samples = opened(path := shard(tmp_path / "a.tok", [100]))
    samples.read(Request(0, 0, 1))
    path.write_bytes(b"")
    with pytest.raises(InputError, match="has changed since the job began"):
        samples.read(Request(0, 0, 1))
    samples.close()
    shard(path, [100], first=6)
    with pytest.raises(InputError, match="has changed since the job began"):
        samples.read(Request(0, 0, 1))

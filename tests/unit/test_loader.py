import signal
import zipfile

import numpy as np
import pytest
from harness import Ranks
from hypothesis import given
from hypothesis import strategies as st
from samples import LIMITS, assert_same_rows, foreign_shard, samples

from codistill.data import loader
from codistill.data.loader import Request, prefetch
from codistill.data.masking import Masker
from codistill.data.order import Order
from codistill.data.rows import concatenate
from codistill.data.shards.hdf5 import BLOCK_ROWS
from codistill.data.shards.reader import find_shards
from codistill.data.tokenizer.finding import open_vocabulary


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    foreign_shard(folder / "x_training_0.hdf5", 2100, compression="gzip")
    foreign_shard(folder / "x_training_1.hdf5", 50, first=2100, length=20)
    foreign_shard(folder / "x_training_2.hdf5", 0)
    foreign_shard(folder / "x_test_0.hdf5", 5, first=5000)
    return folder


@given(
    sizes=st.lists(st.integers(0, 2500), min_size=1, max_size=4).filter(any),
    seed=st.integers(0, 1 << 62),
    cut=st.integers(0, 100),
)
def test_an_epoch_has_every_row_once_however_it_is_asked_for(sizes, seed, cut):
    def listed(first, count):
        runs = Order(sizes).locate(seed, first, count)
        return [(shard, block * BLOCK_ROWS + row) for shard, block, rows in runs for row in rows]

    total = sum(sizes)
    epoch = listed(total, total)
    assert sorted(epoch) == [
        (shard, row) for shard, size in enumerate(sizes) for row in range(size)
    ]
    cut = total * cut // 100
    assert listed(total, cut) + listed(total + cut, total - cut) == epoch


def test_streams_and_epochs_differ_and_reads_stay_local():
    order = Order([3000] * 4)
    epochs = [
        list(order.locate(seed, first, 12000)) for seed, first in [(1, 0), (1, 12000), (2, 0)]
    ]
    assert len({tuple((shard, block) for shard, block, _ in epoch) for epoch in epochs}) == 3
    for epoch in epochs:
        assert len(epoch) == 12
        assert all(len({shard for shard, *_ in epoch[n : n + 3]}) == 1 for n in range(0, 12, 3))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_four_workers_on_a_zip_give_the_folders_batches(folder, tmp_path, compression):
    with zipfile.ZipFile(tmp_path / "data.zip", "w", compression) as archive:
        for path in folder.iterdir():
            archive.write(path, f"wiki_test_split_10/{path.name}")
    requests = [Request(7, first, 100) for first in range(0, 3000, 100)]
    zipped = list(prefetch(samples(tmp_path / "data.zip"), requests, workers=4))
    plain = list(prefetch(samples(folder / "*.hdf5"), requests, workers=0))
    assert_same_rows(concatenate(zipped), concatenate(plain))
    assert sorted(concatenate(zipped).input_ids[:2150, 1]) == list(range(1000, 3150))


def signal_starting_workers(rank, folder):
    def start(worker, inner=loader._start_worker):
        signal.raise_signal(signal.SIGTERM)
        inner(worker)

    loader._start_worker = start
    requests = [Request(7, first, 100) for first in (0, 100)]
    assert [rows.size for rows in prefetch(samples(folder), requests, workers=2)] == [100, 100]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_worker_outlasts_a_signal_that_comes_as_it_starts(folder):
    Ranks(1, signal_starting_workers, folder).succeeds()


def test_shards_are_sorted_by_the_last_word_in_their_paths(tmp_path):
    names = ["a_test_split/training/0", "training_data/b_test_0.hdf5", "latest_training.hdf5"]
    for name in [*names, "training.log", "._x_training.hdf5", "vocab.txt", "other.hdf5"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    training, test = ([s.path.name for s in split] for split in find_shards(str(tmp_path)))
    assert (training, test) == (["0", "latest_training.hdf5"], ["b_test_0.hdf5"])
    assert len(find_shards(str(tmp_path / "other.hdf5")).training) == 1


def test_dynamic_masks_are_fresh_and_depend_only_on_the_sample(folder):
    stored = samples(folder).read(Request(3, 0, 2150))
    dynamic = samples(folder, Masker.from_rows(stored, LIMITS.vocab_size))
    fresh = dynamic.read(Request(3, 0, 2150))
    np.testing.assert_array_equal(fresh.original_ids, stored.original_ids)
    masked = fresh.labels >= 0
    assert (masked.sum(1) == 2).all()
    assert masked.mean(0)[:9] == pytest.approx([0, *[1 / 3] * 3, 0, *[1 / 3] * 3, 0], abs=0.04)
    assert (fresh.input_ids[masked] == 103).mean() == pytest.approx(0.8, abs=0.03)
    parts = concatenate([dynamic.read(Request(3, 0, 13)), dynamic.read(Request(3, 13, 2137))])
    assert_same_rows(parts, fresh)


@given(st.integers(1, 8), st.lists(st.integers(1, 512), min_size=8, max_size=200))
def test_dealt_parts_cover_the_rows_and_differ_by_less_than_one_row(parts, lengths):
    lengths = np.array(lengths[: len(lengths) // parts * parts])
    hands = [Request(0, 0, len(lengths), n, parts).deal(lengths) for n in range(parts)]
    assert sorted(np.concatenate(hands)) == list(range(len(lengths)))
    assert len({len(hand) for hand in hands}) == 1
    assert np.ptp([lengths[hand].sum() for hand in hands]) <= np.ptp(lengths)


def test_special_tokens_inferred_from_rows_are_the_vocabularys(assets):
    vocabulary = open_vocabulary(assets / "phase1" / "vocab.txt")
    inferred = Masker.from_rows(samples(assets / "phase1").read(Request(0, 0, 50)), len(vocabulary))
    known = Masker.from_vocabulary(vocabulary, whole_words=False)
    assert (inferred.mask_id, inferred.separators) == (known.mask_id, known.separators)

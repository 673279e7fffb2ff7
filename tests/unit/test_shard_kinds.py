"""Other trainers' shards, the row index, and `inspect`."""

import gzip
import os
import subprocess
import sys
import zipfile
from itertools import pairwise

import h5py
import numpy as np
import pytest
import torch
from harness import flags, weights
from samples import LIMITS, assert_same_rows, foreign_shard, samples

from codistill.cli import main
from codistill.data.loader import Request
from codistill.data.rows import concatenate
from codistill.data.shards.reader import Reader, find_shards

TYPES = {
    "input_ids": "i2",
    "segment_ids": "i1",
    "masked_lm_positions": "i2",
    "masked_lm_ids": "i2",
    "next_sentence_labels": "i1",
    "packed_input_len": "i2",
    "packed_masked_lm_len": "i2",
}


def sequences(path):
    """A fixed-length shard's rows, without their padding."""
    with h5py.File(path) as shard:
        columns = {name: values[:] for name, values in shard.items()}
    for row, mask in enumerate(columns["input_mask"]):
        tokens, masks = mask.sum(), np.count_nonzero(columns["masked_lm_positions"][row])
        yield {
            "input_ids": columns["input_ids"][row, :tokens],
            "segment_ids": columns["segment_ids"][row, :tokens],
            "masked_lm_positions": columns["masked_lm_positions"][row, :masks],
            "masked_lm_ids": columns["masked_lm_ids"][row, :masks],
            "next_sentence_labels": columns["next_sentence_labels"][row],
        }


def joined(group):
    starts = np.cumsum([0, *(len(each["input_ids"]) for each in group)])
    moved = [
        each | {"masked_lm_positions": each["masked_lm_positions"] + start}
        for each, start in zip(group, starts, strict=False)
    ]
    return {name: np.hstack([each[name] for each in moved]) for name in group[0]} | {
        "packed_input_len": np.diff(starts),
        "packed_masked_lm_len": np.array([len(each["masked_lm_ids"]) for each in group]),
    }


def ragged_shard(path, source, packing=None):
    """`source` in MLPerf's layout. Packed rows hold `packing` sequences, in turn."""
    rows = list(sequences(source))
    if packing:
        ends = [0, *np.cumsum(np.resize(packing, len(rows)))]
        rows = [joined(rows[a:b]) for a, b in pairwise(ends) if rows[a:b]]
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as shard:
        for name, first in rows[0].items():
            dtype = h5py.vlen_dtype(TYPES[name]) if first.ndim else TYPES[name]
            dataset = shard.create_dataset(name, (len(rows),), dtype, compression="gzip")
            for number, row in enumerate(rows):
                dataset[number] = row[name]
    return path


def unpadded(source):
    rows = concatenate(list(Reader(find_shards(str(source)).training, LIMITS).in_order()))
    longest = rows.lengths.max()
    return [array[:, :longest] if array.ndim == 2 else array for array in rows]


@pytest.fixture
def fixed(assets):
    return assets / "phase1" / "corpus_training_0.hdf5"


@pytest.mark.parametrize("packing", [None, [1, 3, 2]], ids=["variable-length", "packed"])
def test_ragged_shards_give_the_fixed_ones_sequences(tmp_path, fixed, packing):
    ragged_shard(tmp_path / "part_0_of_1.hdf5", fixed, packing)
    assert_same_rows(unpadded(tmp_path), unpadded(fixed))


def test_a_packed_batch_counts_rows_and_an_epoch_has_every_sequence(tmp_path):
    source = foreign_shard(tmp_path / "fixed.hdf5", 2400)
    packed = samples(ragged_shard(tmp_path / "packed" / "part_0.hdf5", source, [1, 3, 2]))
    batches = [packed.read(Request(5, first, 400)) for first in (0, 400, 800)]
    assert sorted(concatenate(batches).input_ids[:, 1]) == list(range(1000, 3400))
    assert len({batch.size for batch in batches}) > 1


def test_packing_does_not_change_an_update(tmp_path, fixed, assets, train):
    """One step on every row, so that only the packing differs."""
    count = len(list(sequences(fixed))) // 8 * 8
    with h5py.File(fixed) as whole, h5py.File(even := tmp_path / "even.hdf5", "w") as part:
        for name, values in whole.items():
            part[name] = values[:count]
    packed = ragged_shard(tmp_path / "packed" / "part_0.hdf5", even, [1, 3])
    common = {"config_file": assets / "exact.json", "max_steps": 1, "warmup_proportion": 0}
    common |= {"vocab_file": fixed.with_name("vocab.txt"), "gradient_accumulation_steps": 2}
    for source, batch in ((even, count), (packed, count // 2)):
        output = tmp_path / source.stem
        train(2, input_file=source, train_batch_size=batch, output_dir=output, **common).succeeds()
    ours, expected = weights(tmp_path / "part_0"), weights(tmp_path / "even")
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["u2", "i8", ">i4", "u8"])
def test_any_integer_type(tmp_path, fixed, dtype):
    with h5py.File(fixed) as source, h5py.File(tmp_path / "part-00000-of-00500", "w") as shard:
        for name, values in source.items():
            shard.create_dataset(name, data=values[:].astype(dtype), compression="lzf")
    assert_same_rows(unpadded(tmp_path), unpadded(fixed))


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("part.0.parquet_3", b"PAR1", "Parquet"),
        ("wiki.tfrecord-00001", b"", "TFRecord"),
        ("part-00000-of-00500", b"\x40\x01" + bytes(6) + b"crc!\n", "TFRecord"),
        ("text_document.idx", b"MMIDIDX", "Megatron indexed"),
        ("x_training_0.hdf5", gzip.compress(b"\x89HDF"), "gzip"),
        ("x_training_0.hdf5", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=["parquet", "tfrecord", "unnamed", "megatron", "gzip", "lfs"],
)
def test_other_formats_are_refused_by_name(tmp_path, base_options, refused, name, content, kind):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_bytes(content)
    options = base_options | {"input_file": tmp_path / "data", "output_dir": tmp_path / "run"}
    assert f"{kind} data" in refused("train", "--dry_run", *flags(**options))


@pytest.mark.parametrize("zipped", [False, True])
def test_the_row_index_spares_unchanged_shards(tmp_path, printed, monkeypatch, zipped):
    (data := tmp_path / "data").mkdir()
    source = data / "all.zip" if zipped else data

    def rows_and_opened(*sizes):
        for number, size in sizes:
            foreign_shard(data / f"part_{number}.hdf5", size)
        if zipped and sizes:
            with zipfile.ZipFile(source, "w", zipfile.ZIP_DEFLATED) as archive:
                for path in data.glob("*.hdf5"):
                    archive.write(path, path.name)
        before, opened = sorted(os.listdir(data)), []
        with monkeypatch.context() as patch:
            patch.setattr(Reader, "summary", lambda *a: opened.append(a[1]) or summary(*a))
            patch.setattr("codistill.job.launch.forecast", lambda *_: ())  # It samples rows.
            files = flags(input_file=source, output_dir=tmp_path / "run", config_file="tiny")
            text = printed("train", "--dry_run", *files)
        assert sorted(os.listdir(data)) == before
        return int(text.partition(" rows of")[0].split()[-1]), opened

    summary = Reader.summary
    monkeypatch.setenv("CODISTILL_CACHE", str(tmp_path / "cache"))
    assert rows_and_opened((0, 5), (1, 70), (2, 1)) == (76, [0, 1, 2])
    assert rows_and_opened() == (76, [])
    assert rows_and_opened((1, 9)) == (15, [0, 1, 2] if zipped else [1])
    for index in (tmp_path / "cache").rglob("*.json"):
        index.write_text('{"shards": [')
    assert rows_and_opened() == (15, [0, 1, 2])
    monkeypatch.setenv("CODISTILL_CACHE", os.devnull)
    assert rows_and_opened() == (15, [0, 1, 2])


def test_inspect_describes_shards_and_finds_a_bad_row_anywhere(tmp_path, capsys):
    good = foreign_shard(tmp_path / "part_0.hdf5", 30)
    ragged_shard(tmp_path / "part_1.hdf5", good, [3])
    with h5py.File(foreign_shard(tmp_path / "part_2.hdf5", 2000), "a") as shard:
        shard["masked_lm_positions"][1500, 0] = 11
    (tmp_path / "part_3.hdf5").write_bytes(good.read_bytes()[:-500])
    with h5py.File(ragged_shard(tmp_path / "part_4.hdf5", good, [2]), "a") as shard:
        shard["packed_input_len"][4] = [9, 8]
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", str(tmp_path)])
    expected = [
        "fixed-length, 30 rows, 270 tokens, 22.2% masked, longest 9, highest id 1029",
        "packed, 10 rows of 30 sequences, 270 tokens",
        "part_2.hdf5: row 1500 has masked position 11",
        "part_3.hdf5 is damaged",
        "part_4.hdf5: row 4 has a packed_input_len that does not fit",
        "training: 2 sound, 3 bad; 40 rows of 60 sequences",
    ]
    for phrase, line in zip(expected, capsys.readouterr().out.splitlines(), strict=True):
        assert phrase in line


def test_a_process_ends_cleanly_while_it_reads_a_shard_through_python(assets, tmp_path):
    """As a loader's worker does, with shards in a zip or a store."""
    with zipfile.ZipFile(path := tmp_path / "shards.zip", "w") as archive:
        archive.write(min((assets / "phase1").rglob("*.hdf5")), "a.hdf5")
    script = f"""
import pathlib, threading
from codistill.data.shards.reader import Limits, Reader, Shard
reader = Reader([Shard(pathlib.Path({str(path)!r}), "a.hdf5")], Limits(1000, 1000, 2))
reader.block(0, 0)
threading.Thread(target=lambda held=reader: threading.Event().wait(), daemon=True).start()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

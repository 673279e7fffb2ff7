"""Shards are known by their bytes, during a job and when a run resumes."""

import os
import shutil
import zipfile

import h5py
import pytest
import torch
from conftest import prepare
from harness import flags

from codistill.cli.train import parse_train_config
from codistill.data.loader import Request
from codistill.data.shards import content
from codistill.data.shards.reader import Shard
from codistill.errors import InputError
from codistill.spec.run import build_run_spec


@pytest.fixture(params=["pairs", "tokens"])
def shard(request, assets, tmp_path):
    """The only training shard of its folder. Pairs are stored uncompressed, in several blocks."""
    how = {"vocab_file": assets / "phase1" / "vocab.txt", "max_seq_length": 24}
    data = tmp_path / "data"
    if request.param == "tokens":
        prepare(assets / "text.txt", output_dir=data, shard_format="tokens", **how)
        return next(data.glob("*training*"))
    data.mkdir()
    shutil.copy(how["vocab_file"], data)
    with (
        h5py.File(assets / "phase1" / "corpus_training_0.hdf5") as small,
        h5py.File(data / "training.hdf5", "w") as large,
    ):
        for name, rows in small.items():
            large[name] = rows[:].repeat(1 + 1500 // len(rows), axis=0)
    return data / "training.hdf5"


def edit(shard):
    """Change one late token in place, and hide that from the size and the modification time."""
    before = shard.stat()
    if shard.suffix == ".tok":
        with shard.open("r+b") as file:
            file.seek(-6, os.SEEK_END)
            token = file.read(1)[0]
            file.seek(-6, os.SEEK_END)
            file.write(bytes([50 + (token == 50)]))
    else:
        with h5py.File(shard, "r+", locking=False) as file:
            file["input_ids"][1400, 1] = 50 + (file["input_ids"][1400, 1] == 50)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shard.stat().st_size == before.st_size


@pytest.fixture
def opened(assets, tmp_path):
    def data(source):
        files = {"input_file": source, "config_file": assets / "classic.json"}
        config = parse_train_config(flags(output_dir=tmp_path / "run", max_steps=2, **files))
        return build_run_spec(config, 1, torch.device("cpu")).data

    return data


def read_epoch(samples):
    samples.read(Request(0, 0, 3200))
    samples.close()


def test_an_edit_stops_the_job_and_a_touch_does_not(shard, opened):
    samples = opened(shard.parent).samples()
    read_epoch(samples)
    shard.touch()
    read_epoch(samples)
    edit(shard)
    with pytest.raises(InputError, match=f"{shard.name} has changed since the job began"):
        read_epoch(samples)


def test_a_write_outside_the_sampled_bytes_stops_the_job(shard, opened, monkeypatch):
    monkeypatch.setattr("codistill.spec.data.share_of_bytes", lambda _: 4)
    samples = opened(shard.parent).samples()
    shard.chmod(0o600)
    read_epoch(samples)
    edit(shard)
    shard.touch()
    with pytest.raises(InputError, match="has changed since the job began"):
        read_epoch(samples)


def test_a_run_knows_its_data_when_moved_but_not_when_edited(shard, opened, tmp_path):
    first = opened(shard.parent).setting
    assert opened(shutil.copytree(shard.parent, tmp_path / "moved")).setting == first
    edit(shard)
    assert opened(shard.parent).setting != first


@pytest.mark.parametrize("most", [100, 1000, 1 << 20])
@pytest.mark.parametrize("packing", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_both_ends_count_and_a_zip_does_not(tmp_path, monkeypatch, most, packing):
    monkeypatch.setattr(content, "_STRETCH_BYTES", 30)
    data, path = os.urandom(1000), tmp_path / "shard"
    found = []
    for each in (data, bytes([data[0] ^ 1]) + data[1:], data[:-1] + bytes([data[-1] ^ 1])):
        path.write_bytes(each)
        found.append(Shard(path).content(most))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", packing) as archive:
        archive.writestr("shard", data)
    assert len(set(found)) == 3 and Shard(tmp_path / "a.zip", "shard").content(most) == found[0]

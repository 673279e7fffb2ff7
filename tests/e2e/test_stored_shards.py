"""Shards on a real S3 server."""

import os
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import documents, write_documents
from harness import Ranks, assert_same_run, flags

from codistill.cli import main
from codistill.cli.train import parse_train_config
from codistill.data.loader import Request, Samples
from codistill.data.shards import streaming
from codistill.data.shards.hdf5 import Limits, append_rows
from codistill.data.shards.reader import Reader, find_shards, shards_vocabulary
from codistill.data.shards.streaming import Range, read_ranges, uncached
from codistill.data.shards.tokens import Header
from codistill.data.windows import TokenSamples
from codistill.errors import InputError
from codistill.spec.run import build_run_spec

CHUNK = 4096


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Small chunks make small shards behave as large ones do."""
    monkeypatch.setenv("CODISTILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(streaming, "CHUNK_BYTES", CHUNK)
    monkeypatch.setattr(streaming, "_PAGE_BYTES", 512)
    return tmp_path / "cache"


@pytest.fixture
def requested(monkeypatch):
    """The size of each download."""
    sizes, usual = [], streaming._request
    monkeypatch.setattr(streaming, "_request", lambda r: sizes.append(r.stop - r.start) or usual(r))
    return sizes


@pytest.fixture(scope="module")
def tokens(s3, assets, tmp_path_factory):
    """Token shards that `prepare` has uploaded, and a copy of them."""
    folder, url = tmp_path_factory.mktemp("tokens"), s3.url()
    text = write_documents(folder / "text.txt", documents(200))
    how = {"shard_format": "tokens", "vocab_file": assets / "phase1" / "vocab.txt"}
    main(["prepare", str(text), *flags(output_dir=url, max_seq_length=24, num_workers=1, **how)])
    return url, s3.download(url, folder / "shards")


def cached_bytes(cache):
    return sum(path.stat().st_size for path in cache.glob("shards.v1/chunks/*"))


def one_file(s3, tmp_path, content):
    (tmp_path / "data").mkdir(exist_ok=True)
    (tmp_path / "data" / "training.tok").write_bytes(content)
    return find_shards(s3.upload(tmp_path / "data", s3.url(tmp_path.name))).training[0].path


def samples_of(source, how=lambda file: file):
    shards, limits = find_shards(str(source)).training, Limits(101, 48, 2)
    if shards[0].holds_tokens:
        files = [how(shard.path) for shard in shards]
        limits = limits._replace(vocabulary=shards_vocabulary(str(source)))
        return TokenSamples(files, list(map(Header.read, files)), limits)
    reader = Reader(shards, limits)
    return Samples(shards, list(map(reader.summary, range(len(shards)))), limits)


def assert_same_rows(ours, theirs):
    for request in (Request(1, 0, 16), Request(2, 5000, 40)):
        np.testing.assert_equal(tuple(ours.read(request)), tuple(theirs.read(request)))


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*training*", "/a*", "/a/*.hdf5", "/all.zip"])
@pytest.mark.first_case
def test_a_source_names_the_same_shards_and_rows_as_on_a_disk(s3, assets, tmp_path, pattern):
    folder = tmp_path / "corpus"
    for name in ("a", "a-b", "b/c"):
        shutil.copytree(assets / "phase1", folder / name)
    if pattern == "/all.zip":
        with zipfile.ZipFile(folder / "all.zip", "w") as archive:
            for kind, path in enumerate(sorted(folder.glob("a*/*training*"))):
                archive.write(path, path.relative_to(folder), zipfile.ZIP_DEFLATED * (kind % 2))
    url = s3.upload(folder)
    for ours, theirs in zip(
        find_shards(url + pattern), find_shards(f"{folder}{pattern}"), strict=True
    ):
        assert [str(s).replace(url, str(folder)) for s in ours] == list(map(str, theirs))
    found = [shards_vocabulary(f"{root}{pattern}") for root in (url, folder)]
    assert len({each and each.fingerprint for each in found}) == 1
    assert_same_rows(samples_of(url + pattern), samples_of(f"{folder}{pattern}"))


def test_a_job_starts_without_downloading_its_shards(s3, assets, tmp_path, requested, monkeypatch):
    monkeypatch.setattr(streaming, "_PAGE_BYTES", 1 << 14)
    monkeypatch.setattr("codistill.data.shards.content.SOURCE_BYTES", 1 << 15)
    limits, folder = Limits(101, 48, 2), shutil.copytree(assets / "phase1", tmp_path / "shards")
    rows = Reader(find_shards(str(folder)).training, limits).block(0, 0)
    shuffled = rows.take(np.random.default_rng(0).integers(rows.size, size=1 << 17))
    append_rows(large := folder / "large_training.hdf5", shuffled, slots=8)
    options = {"config_file": assets / "classic.json", "output_dir": tmp_path / "run"}
    config = parse_train_config(flags(input_file=s3.upload(folder), learning_rate=1, **options))
    assert build_run_spec(config, 1, torch.device("cpu")).data.size > 1 << 17
    assert sum(requested) < large.stat().st_size / 3


def test_token_shards_give_the_same_rows_and_are_downloaded_once(tokens, requested):
    samples = samples_of(tokens[0])
    assert set(requested) == {512}  # Only the headers.
    assert_same_rows(samples, samples_of(tokens[1]))
    requested.clear()
    assert_same_rows(samples, samples_of(tokens[1]))
    assert not requested


def test_token_shards_that_do_not_fit_are_read_sample_by_sample(tokens, requested, cache):
    assert_same_rows(samples_of(tokens[0], uncached), samples_of(tokens[1]))
    assert max(requested) <= 512 and not cached_bytes(cache)


def test_training_on_token_shards_that_do_not_fit(tokens, train, tmp_path, run):
    train(input_file=tokens[1], output_dir=tmp_path / "expected").succeeds()
    small = {"CODISTILL_SHARD_CACHE_GB": "1e-5"}
    job = train(input_file=tokens[0], env=lambda _: small).succeeds()
    assert "every sample costs a request" in job.output
    assert_same_run(run, tmp_path / "expected")


def read_at_random(rank, file, content, cache):
    os.environ.update(CODISTILL_CACHE=str(cache), CODISTILL_SHARD_CACHE_GB=str(10 * CHUNK / 1e9))
    streaming.CHUNK_BYTES, random = CHUNK, np.random.default_rng(rank)
    for _ in range(8):
        starts = random.integers(len(content) - 5000, size=4).tolist()
        ranges = [Range(file, start, start + int(random.integers(1, 5000))) for start in starts]
        assert read_ranges(ranges) == [content[each.start : each.stop] for each in ranges]
        with streaming.in_turn(cache / "shards.v1" / "locks" / "tally"):
            assert 0 < cached_bytes(cache) <= 10 * CHUNK


def test_processes_share_a_cache_that_stays_within_its_size(s3, tmp_path, cache):
    content = np.random.default_rng(0).bytes(40 * CHUNK + 7)
    Ranks(3, read_at_random, one_file(s3, tmp_path, content), content, cache).succeeds()


@pytest.mark.parametrize("replacement", [b"b" * 9000, b"b"], ids=["same size", "shorter"])
def test_a_shard_that_is_replaced_is_refused(s3, tmp_path, replacement):
    file = one_file(s3, tmp_path, b"a" * 9000)
    assert read_ranges([Range(file, 0, 1)]) == [b"a"]
    newer = one_file(s3, tmp_path, replacement)
    with pytest.raises(InputError, match=r"training\.tok has changed since the job began"):
        read_ranges([Range(file, 8999, 9000)])
    assert read_ranges([Range(newer, 0, 1)]) == [b"b"]


@pytest.mark.slow
def test_a_read_waits_for_the_store_to_come_back(s3, tmp_path, monkeypatch):
    file, restart = one_file(s3, tmp_path, b"content"), threading.Thread(target=s3.start)
    monkeypatch.setattr(streaming.logger, "warning", lambda _: restart.start())
    s3.stop()
    assert read_ranges([Range(file, 1, 3)]) == [b"on"]
    restart.join()


def test_shards_that_are_absent_or_partly_uploaded_are_refused(s3, assets, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        find_shards(s3.url())
    folder = Path(shutil.copytree(assets / "phase1", tmp_path / "shards"))
    (folder / ".codistill-partial").touch()
    with pytest.raises(InputError, match="only partly uploaded"):
        find_shards(s3.upload(folder))

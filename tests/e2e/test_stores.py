"""What we assume of stores and their clients, on SeaweedFS, MinIO and an emulator of GCS."""

import errno
import json
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import pytest
import torch
from harness import assert_same_run, free_port, until
from proxy import Proxy
from s3 import MINIO, MinIO
from test_stored_runs import pauses, steps

from codistill.checkpoint.mirror import Mirror
from codistill.checkpoint.stored import StoredRun
from codistill.data.shards import streaming
from codistill.data.shards.sources import source_files
from codistill.errors import InputError
from codistill.storage import clients
from codistill.storage.copies import download
from codistill.storage.store import Store, list_files
from codistill.storage.urls import URL

SLOW = pytest.mark.slow
S3 = ["s3", pytest.param("minio", marks=SLOW)]
on_s3 = pytest.mark.parametrize("server", S3, indirect=True)
on_gcs = pytest.mark.parametrize("server", [pytest.param("gcs", marks=SLOW)], indirect=True)
on_all = pytest.mark.parametrize("server", [*S3, pytest.param("gcs", marks=SLOW)], indirect=True)


@pytest.fixture(scope="module")
def minio():
    if not MINIO:
        pytest.skip("MinIO is not installed; see CONTRIBUTING.md")
    with MinIO() as server:
        yield server


@pytest.fixture(scope="module")
def gcs():
    create = pytest.importorskip("gcp_storage_emulator.server").create_server
    with create("127.0.0.1", port := free_port(), True, default_bucket="bucket") as server:
        server.port = port
        yield server


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def store(server, proxy, monkeypatch, tmp_path):
    """A new folder, which a new client reaches through the proxy."""
    if scheme := "s3" * hasattr(server, "environment"):
        variables = server.environment | {"AWS_ENDPOINT_URL": proxy.address}
    else:
        variables = {"STORAGE_EMULATOR_HOST": proxy.address}
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    variables |= {"AWS_MAX_ATTEMPTS": "1", "CODISTILL_CACHE": str(tmp_path / "cache")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    kind = fsspec.get_filesystem_class(scheme or "gs")
    kind.clear_instance_cache()
    yield Store(URL(f"{scheme or 'gs'}://bucket/{secrets.token_hex(4)}"))
    kind.clear_instance_cache()


@pytest.fixture
def credentials(store, monkeypatch, tmp_path):
    """Writes the file that `aws configure` does."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
    lines = "[default]\naws_access_key_id={}\naws_secret_access_key={}\n"
    return lambda key, secret: path.write_text(lines.format(key, secret))


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def gcs_error(status, message):
    return status, json.dumps({"error": {"code": status, "message": message}}).encode()


def emulates_gcs(address, rank):
    os.environ["STORAGE_EMULATOR_HOST"], fsspec.config.conf["gs"] = address, {"token": "anon"}


def first_chunk(store, stop):
    (found,) = source_files(str(store.root))
    return streaming.Range(found.file, 0, stop)


@on_all
def test_each_operation(store, tmp_path):
    store.write("a/b.txt", b"content")
    store.write("empty", b"")
    store.copy("a/b.txt", "c")
    store.rename("c", "d")
    assert store.list().keys() == {"a", "d", "empty"} and store.list("absent") == {}
    assert list(list_files(store.root)) == ["a/b.txt", "d", "empty"]
    assert list(list_files(store.root, deep=False)) == ["d", "empty"]
    for deep in (True, False):
        assert list(list_files(store.root / "d", deep)) == [""]
        assert not list_files(store.root / "absent", deep)
    assert (store.read("d", 4), store.read("empty", 4)) == (b"cont", b"")
    assert store.sha256("d") == Store(download(store.root, ["d"])).sha256("d")
    file = list_files(store.root)["d"]
    assert file.read(1, 4) == b"ont" and file.version == store.version("d")
    for replacement in (b"CONTENT", b"c"):
        store.write("d", replacement)
        assert file.read(1, 4) is None
    store.remove("d", "absent")
    assert store.exists("empty") and not store.exists("d")


@on_s3
def test_renewed_credentials_are_read(server, store, credentials):
    credentials("EXPIRED", "expired")
    for attempt in (partial(store.write, "a", b"a"), partial(store.exists, "a"), store.list):
        with pytest.raises(PermissionError, match="renew the credentials"):
            attempt()
    credentials(server.key, server.secret)
    store.write("a", b"a")
    assert store.read("a", 1) == b"a"


@SLOW
@pytest.mark.parametrize("server", ["minio"], indirect=True)
def test_a_run_saves_on_when_its_key_is_replaced(
    server, store, credentials, train, run, assets, tmp_path
):
    options = {"num_steps_per_checkpoint": 2, "input_file": server.upload(assets / "phase1")}
    credentials(server.key, server.secret)
    train(**options).succeeds()
    gate, url = tmp_path / "gate", str(store.root)
    job = train(**options, output_dir=url, hook=partial(pauses, 3, gate))
    until(lambda: gate.exists() and steps(server, url) == [2])
    server.stop()
    server.key, server.secret = "ANOTHERKEY", secrets.token_hex(20)
    server.start()
    gate.unlink()
    until(lambda: "renew the credentials" in job.output)
    credentials(server.key, server.secret)
    job.succeeds()
    assert_same_run(server.download(url, tmp_path / "copy"), run)


@on_s3
def test_a_shard_is_read_once_its_token_is_renewed(store, proxy, monkeypatch):
    store.write("a.tok", b"content")
    chunk, warnings = first_chunk(store, 3), []
    proxy.answer = lambda request: None if warnings else s3_error(400, "ExpiredToken")
    monkeypatch.setattr(streaming.logger, "warning", warnings.append)
    monkeypatch.setattr(streaming, "_RETRY_SECONDS", 0)
    assert streaming.read_ranges([chunk]) == [b"con"]
    assert "renew the credentials" in warnings[0]


@on_s3
def test_an_error_without_a_message_is_named_by_its_code(store, proxy):
    proxy.answer = lambda request: (400, b"<Error><Code>InvalidArgument</Code><Message/></Error>")
    with pytest.raises(OSError, match="InvalidArgument"):
        store.write("a", b"a")


@on_gcs
@pytest.mark.parametrize("status", [401, 403])
def test_lost_access_to_gcs_is_no_outage(store, proxy, status, monkeypatch):
    store.write("a.tok", b"content")
    chunk = first_chunk(store, 3)
    proxy.answer = lambda request: gcs_error(status, "The caller does not have access.")
    with pytest.raises(PermissionError, match=r"does not have access.*renew the credentials"):
        store.write("b", b"")
    monkeypatch.setitem(streaming._PATIENCE_SECONDS, errno.EACCES, 0)
    with pytest.raises(InputError, match="renew the credentials"):
        streaming.read_ranges([chunk])


@on_all
def test_a_listing_that_fails_is_not_an_empty_folder(store, proxy):
    store.write("vocab.txt", b"a")
    copy = download(store.root, ["*"], deep=False)
    proxy.answer = lambda request: s3_error(400, "Unusual") if "prefix=" in request.path else None
    for deep in (False, True):
        with pytest.raises(OSError, match="Unusual"):
            download(store.root, ["*"], deep=deep)
    assert (copy / "vocab.txt").exists()


def test_a_subfolder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    def scandir(path, usual=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return usual(path)

    (tmp_path / "closed").mkdir()
    (tmp_path / "a.hdf5").touch()
    monkeypatch.setattr(os, "scandir", scandir)
    for source in (str(tmp_path), f"file://{tmp_path}"):
        with pytest.raises(PermissionError):
            source_files(source)


@on_s3
def test_uploads_have_no_checksum_unless_the_user_asks(store, proxy, monkeypatch):
    store.write("a", b"a")
    assert "x-amz-checksum" not in str(proxy.requests[-1].headers).lower()
    theirs = {"config_kwargs": {"request_checksum_calculation": "when_supported"}}
    monkeypatch.setitem(fsspec.config.conf, "s3", theirs)
    store.write("a", b"a")
    assert "x-amz-checksum" in str(proxy.requests[-1].headers).lower()


@on_s3
def test_a_download_in_parts_outlasts_broken_connections(store, proxy, monkeypatch, tmp_path):
    def cut_two_parts(request):
        request.cut = "bytes=4096-" in request.headers.get("Range", "") and next(cuts, False)

    monkeypatch.setitem(fsspec.config.conf, "s3", {"default_block_size": 4096})
    store.write("large", content := os.urandom(3 * 4096))
    cuts, proxy.answer = iter([True, True]), cut_two_parts
    store.download("large", tmp_path / "large")
    assert (tmp_path / "large").read_bytes() == content and not list(cuts)


@on_s3
def test_one_conditional_write_wins_a_race(store, proxy):
    conflicts = iter([s3_error(409, "ConditionalRequestConflict")] * 6)
    proxy.answer = lambda request: request.command == "PUT" and next(conflicts, None)
    with ThreadPoolExecutor(3) as pool:
        won = list(pool.map(lambda n: store.create("round", b"%d" % n), range(3)))
    assert sum(won) == 1 and store.read("round", 9) == b"%d" % won.index(True)


@on_s3
def test_a_chunk_costs_one_request_and_waits_for_no_upload(store, proxy):
    store.write("a.tok", b"content")
    chunk, read = first_chunk(store, 3), threading.Event()
    proxy.requests.clear()
    proxy.answer = lambda request: request.command == "PUT" and not read.wait(10)
    with ThreadPoolExecutor(20) as pool:
        uploads = [pool.submit(store.write, f"part.{n}", b"a") for n in range(20)]
        until(lambda: len(proxy.requests) >= 20)
        assert streaming.read_ranges([chunk]) == [b"con"]
        assert not any(upload.done() for upload in uploads) and len(proxy.requests) == 21
        read.set()


@on_gcs
def test_a_chunk_costs_one_request_where_gcs_names_its_generation(store, proxy):
    store.write("a.tok", b"content")
    chunk = first_chunk(store, 7)
    about = clients.request(chunk.file.url, lambda system, path: system.info(path))
    proxy.requests.clear()
    proxy.headers = {"x-goog-generation": about["generation"]}  # The emulator leaves it out.
    assert streaming.read_ranges([chunk]) == [b"content"]
    assert sum("alt=media" in each.path for each in proxy.requests) == 1
    assert not any("a.tok" in each.path and "media" not in each.path for each in proxy.requests)


@on_gcs
def test_metrics_that_grow_during_their_upload_block_nothing(store, proxy, tmp_path):
    def grow(request):
        with metrics.open("ab") as file:
            file.write(b"{}\n")
        span = request.headers.get("Content-Range", "0/1").rpartition("-")[2]
        last, size = map(int, span.split("/"))
        return last >= size and gcs_error(400, "The range is past the end of the upload.")

    (metrics := tmp_path / "metrics.0.jsonl").write_bytes(content := b"{}\n" * (2 << 20))
    proxy.answer = grow
    Mirror(StoredRun(store.root), tmp_path, "job", {}, torch.distributed.HashStore(), 0).send()
    assert store.read(metrics.name, 1 << 30) == content


@SLOW
@pytest.mark.parametrize("server", ["minio", "gcs"], indirect=True)
def test_a_run_resumes_from_the_store(store, proxy, train, run, assets, tmp_path):
    for path in (assets / "phase1").iterdir():
        store.write(f"shards/{path.name}", path)
    train(num_steps_per_checkpoint=2).succeeds()
    options = {"input_file": store.root / "shards", "output_dir": store.root / "run"}
    options["hook"] = partial(emulates_gcs, proxy.address)
    for stop in (4, -1):
        machine = {"cache_dir": tmp_path / f"cache{stop}", "steps_this_run": stop}
        job = train(**options, **machine, num_steps_per_checkpoint=2).succeeds()
    assert "resuming from" in job.output
    assert_same_run(download(store.root / "run", ["*"]), run)

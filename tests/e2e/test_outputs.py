"""The folders that commands make, on a disk and on a real S3 server, when jobs die or overlap."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from harness import ROOT, Ranks, flags, until

from codistill.checkpoint.loading import open_model
from codistill.cli import main
from codistill.data.prepare.folder import Folder
from codistill.errors import InputError
from codistill.storage import local, outputs
from codistill.storage.claim import UPLOAD
from codistill.storage.copies import download
from codistill.storage.outputs import STAGING, holds, move_aside, output_folder
from codistill.storage.store import Store, list_files
from codistill.storage.urls import location

FILES = {"a.txt": b"a", "b/c.txt": b"c", "d.txt": b"d"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CODISTILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(local, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(outputs, "_HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(outputs, "_SILENCE_SECONDS", 0.3)
    return tmp_path / "cache"


@pytest.fixture
def url(s3):
    return location(s3.url())


@pytest.fixture(params=["folder", "file", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("url")
    return location("file://" * (request.param == "file") + str(tmp_path / "out[1]"))


def contents(place):
    if isinstance(place, Path):
        return {str(p.relative_to(place)): p.read_bytes() for p in place.rglob("*") if p.is_file()}
    return {name: Store(place).read(name, 1 << 20) for name in list_files(place)}


def write(place, files=FILES, **how):
    with output_folder(place, **how) as folder:
        for name, content in files.items():
            Store(folder).write(name, content)


def die_before(name, rank):
    """Die just as the file `name` is to move into place."""

    def dying(usual):
        def rename(*arguments):
            if str(arguments[-1]).endswith(name):
                os.killpg(0, signal.SIGKILL)
            return usual(*arguments)

        return rename

    Path.rename, Store.rename = dying(Path.rename), dying(Store.rename)


def dies_before(rank, name, cache, function, *arguments):
    os.environ["CODISTILL_CACHE"] = str(cache)
    die_before(name, rank)
    function(*arguments)


@pytest.mark.slow
def test_what_a_killed_job_left_is_not_whole_and_is_replaced(place, cache):
    Ranks(1, dies_before, "d.txt", cache, write, place).is_killed()
    assert Store(place).exists("a.txt") and not holds(place, "a.txt")
    write(place, {"e.txt": b"e"})
    assert contents(place) == {"e.txt": b"e"} and holds(place, "e.txt")
    assert not contents(cache)


@pytest.mark.parametrize("name", ["notes/mine.txt", "a.txt", "d.txt"])
@pytest.mark.first_case
def test_files_that_the_user_adds_after_a_kill_stay(place, cache, name):
    Ranks(1, dies_before, "d.txt", cache, write, place).is_killed()
    Store(place).write(name, b"m")
    with pytest.raises(InputError, match="is not empty"):
        write(place)
    assert contents(place)[name] == b"m" and not holds(place, "a.txt")


def test_a_file_that_appears_during_the_work_is_not_overwritten(place):
    with pytest.raises(InputError, match=r"is not empty \(a\.txt\)"):  # noqa: SIM117
        with output_folder(place, shared=True) as folder:
            (folder / "a.txt").write_text("ours")
            Store(place).write("a.txt", b"mine")
    assert contents(place) == {"a.txt": b"mine"}


def test_a_folder_is_moved_aside_whole(place):
    assert move_aside(place) is None
    for number in (1, 2):
        write(place)
        assert str(aside := move_aside(place)) == f"{place}.{number}"
        assert contents(aside) == FILES and not contents(place)


def test_a_failed_prepare_claims_nothing(url, assets, refused, tmp_path):
    (tmp_path / "empty.txt").touch()
    refused("prepare", tmp_path / "empty.txt", *flags(output_dir=url, vocab_size=101))
    assert not contents(url)


@pytest.mark.parametrize("marker", [b"", b'{"format": 1, "job": "dead"}'])
def test_prepare_leaves_the_users_files_beside_a_dead_jobs_marker(url, assets, refused, marker):
    before = {STAGING: marker, "thesis/draft.tex": b"mine", "vocab.txt": b"mine"}
    for name, content in before.items():
        Store(url).write(name, content)
    argv = flags(output_dir=url, vocab_size=101)
    assert "is not empty (thesis, vocab.txt)" in refused("prepare", assets / "text.txt", *argv)
    assert contents(url) == before


def prepare_dies_at_its_end(rank, argv):
    Folder.finish = lambda *_: os.killpg(0, signal.SIGKILL)
    main(argv)


def test_a_killed_prepare_is_no_input_and_running_it_again_clears_up(place, cache, assets, refused):
    argv = ["prepare", str(assets / "text.txt"), *flags(output_dir=place, vocab_size=101)]
    Ranks(1, prepare_dies_at_its_end, argv).is_killed()
    assert "is only partly" in refused("inspect", place)
    main(argv)
    assert "vocab.txt" in contents(place) and not contents(cache / "uploads")
    assert not [name for name in contents(place) if name.startswith(".")]


def test_a_killed_export_of_a_run_on_text_is_finished_by_the_same_command(train, run, assets):
    options = {"input_file": None, "text": assets / "text.txt", "max_steps": 2}
    options |= {"vocab_file": assets / "phase1" / "vocab.txt"}
    hook = partial(die_before, "model/model.safetensors")
    train(hook=hook, **options).is_killed()
    assert os.listdir(run / "model") and not (run / "model" / "model.safetensors").exists()
    train(**options).succeeds()
    assert open_model(str(run / "model")).vocabulary and not any(run.glob("model/.*"))


def test_a_download_that_is_cut_short_is_fetched_again(url):
    write(url, {"config.json": b"12345"})
    os.truncate(download(url, ["*"]) / "config.json", 2)
    assert (download(url, ["*"]) / "config.json").read_bytes() == b"12345"


def test_only_the_storage_package_deletes():
    deleting = re.compile(r"\.(unlink|rmtree|rmdir|removedirs|rm|rm_file)\(|\bos\.remove\(")
    sources = [path for path in ROOT.glob("codistill/**/*.py") if path.parent.name != "storage"]
    assert sources and not [path for path in sources if deleting.search(path.read_text())]


def works_until(rank, gate, cache, place):
    os.environ["CODISTILL_CACHE"], outputs._HEARTBEAT_SECONDS = str(cache), 0.1
    with output_folder(place) as folder:
        (folder / "first.txt").write_text("first")
        gate.touch()
        until(lambda: not gate.exists())


@pytest.mark.parametrize("machine", ["cache", "another"])
def test_a_second_job_is_refused_while_the_first_lives(place, tmp_path, monkeypatch, machine):
    monkeypatch.setattr(outputs, "_SILENCE_SECONDS", 30)
    first = Ranks(1, works_until, gate := tmp_path / "gate", tmp_path / machine, place)
    until(gate.exists)
    with pytest.raises(InputError, match="another job is writing"):
        write(place)
    gate.unlink()
    first.succeeds()
    assert contents(place) == {"first.txt": b"first"}


@pytest.mark.parametrize("request_kind", ["write", "rename"])
def test_a_late_request_of_a_job_that_was_taken_over_changes_nothing(
    url, tmp_path, monkeypatch, request_kind
):
    hung, released, usual = threading.Event(), threading.Event(), getattr(Store, request_kind)

    def hanging(self, name, what):
        if str(what).endswith("d.txt") and not hung.is_set():
            hung.set()
            released.wait()
        usual(self, name, what)

    monkeypatch.setattr(Store, request_kind, hanging)
    monkeypatch.setattr(outputs, "_is_alive", lambda store: False)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(write, url)
        try:
            assert hung.wait(60)
            monkeypatch.setenv("CODISTILL_CACHE", str(tmp_path / "another"))
            write(url, {"d.txt": b"second"})
        finally:
            released.set()
        with pytest.raises(InputError, match="another job has started"):
            first.result()
    assert contents(url) == {"d.txt": b"second"}


def test_an_upload_that_fails_keeps_the_files_and_can_be_repeated(url, cache, monkeypatch):
    def failing(self, name, content, usual=Store.write):
        if name.startswith(UPLOAD):
            raise OSError(5, "The store is down", str(url))
        usual(self, name, content)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", failing)
        with pytest.raises(InputError, match="The files are kept in") as error:
            write(url)
    assert contents(Path(str(error.value).split()[-1])) == FILES
    write(url)
    assert contents(url) == FILES and not contents(cache)

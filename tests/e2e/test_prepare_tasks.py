"""`prepare` in shares, after kills, from URLs and on Ray, and what it does about copies."""

import gzip
import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import prepare, write_documents
from harness import Ranks, flags, free_port, until

from codistill.cli import main
from codistill.data.prepare import chunks, dedup, plan, tokenize, workers
from codistill.data.prepare.similar import HeldOut
from codistill.data.prepare.spool import Passage
from codistill.data.shards.tokens import Header
from codistill.data.text.documents import read_documents
from codistill.data.text.parts import Part
from codistill.data.tokenizer.vocabulary import SPECIAL_TOKENS

WORDS = [f"w{n}" for n in range(3000)]
CLS, SEP = 2, 3


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST_CHUNK", 4000)


@pytest.fixture
def how(tmp_path):
    """Each word is a token."""
    (vocab := tmp_path / "words").write_text("\n".join([*SPECIAL_TOKENS.values(), *WORDS]))
    return {"vocab_file": vocab, "shard_format": "tokens", "test_fraction": 0.1, "num_workers": 1}


def texts(count, seed=0, words=100):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def edited(text, changes, rng):
    words = text.split()
    for place in rng.sample(range(len(words)), changes):
        words[place] = rng.choice(WORDS)
    return " ".join(words)


def jsonl(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


@pytest.fixture
def corpus(tmp_path):
    """Files of every kind, the first of which has copies in the last."""
    (folder := tmp_path / "text").mkdir()
    jsonl(folder / "a.jsonl", texts(60))
    pq.write_table(pa.table({"text": texts(60, 1)}), folder / "b.parquet", row_group_size=25)
    write_documents(
        folder / "c.txt", [[f"{each}." for each in texts(4, n, 25)] for n in range(2, 62)]
    )
    (folder / "d.jsonl.gz").write_bytes(
        gzip.compress(jsonl(tmp_path / "d", texts(20)).read_bytes())
    )
    return folder


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".json"}


def stored(folder, split):
    """The documents of the token shards, as text again."""
    found = []
    for path in folder.glob(f"corpus_{split}_*.tok"):
        tokens = np.memmap(path, "<u2", "r")[-Header.read(path).tokens :]
        for document in np.split(tokens, np.flatnonzero(tokens == CLS)[1:]):
            assert document[0] == CLS and document[-1] == SEP
            found.append(
                " ".join(WORDS[token - 5] for token in document[1:-1].tolist() if token > 4)
            )
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"dedup": "near"},
        {},
        {"vocab_file": None, "vocab_size": 200},
        {"shard_format": "pairs", "dupe_factor": 1, "dedup": "exact"},
    ],
)
@pytest.mark.first_case
def test_shares_in_any_order_give_the_same_shards(
    corpus, how, tmp_path, refused, monkeypatch, options
):
    monkeypatch.setattr(plan, "SAMPLE_BYTES", 40_000)
    monkeypatch.setattr(plan, "SAMPLE_CHUNKS", 5)
    monkeypatch.setattr("codistill.data.prepare.job._CHUNKS_IN_PAIRS", 3)
    how |= options
    whole = shards(prepare(corpus, output_dir=tmp_path / "whole", **how))
    assert len(whole) > 4 and any("test" in name for name in whole)
    for task in (2, 0):
        out = prepare(corpus, output_dir=tmp_path / "out", num_tasks=3, task_id=task, **how)
        assert "is only partly written" in refused("inspect", out)
    for task in (1, 0):  # The last changes nothing.
        assert shards(prepare(corpus, output_dir=out, num_tasks=3, task_id=task, **how)) == whole


def share(rank, count, *argv):
    chunks.SMALLEST_CHUNK = 4000
    main(["prepare", *map(str, argv), f"--num_tasks={count}", f"--task_id={rank}"])


@pytest.mark.parametrize("store", ["folder", "s3"])
@pytest.mark.first_case
def test_shares_that_run_at_once(corpus, how, tmp_path, request, store):
    how["dedup"] = "near"
    text, out = corpus, tmp_path / "out"
    if store == "s3":
        s3 = request.getfixturevalue("s3")
        s3.upload(corpus, text := s3.url())
        out = s3.url()
    Ranks(3, share, 3, text, *flags(output_dir=out, **how)).succeeds()
    out = s3.download(out, tmp_path / "out") if store == "s3" else out
    assert shards(out) == shards(prepare(corpus, output_dir=tmp_path / "whole", **how))


@pytest.mark.slow
def test_a_pool_gives_the_same_shards(corpus, how, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "BYTES_FOR_A_WORKER", 1)
    (corpus / "e.gz").write_bytes(gzip.compress(jsonl(tmp_path / "e", texts(900, 99)).read_bytes()))
    one = prepare(corpus, output_dir=tmp_path / "one", dedup="near", **how)
    two = prepare(corpus, output_dir=tmp_path / "two", dedup="near", **how | {"num_workers": 2})
    assert shards(one) == shards(two)


def killed_in_task(rank, number, *argv):
    def write(job, task, *rest, usual=tokenize.write_training):
        result = usual(job, task, *rest)
        if task == number:
            os.killpg(0, signal.SIGKILL)
        return result

    tokenize.write_training = write
    share(0, 1, *argv)


def test_a_killed_job_repeats_only_its_unfinished_tasks(corpus, how, tmp_path, refused):
    argv = corpus, *flags(output_dir=(out := tmp_path / "out"), **how)
    Ranks(1, killed_in_task, 3, *argv).is_killed()
    done = {path: path.stat().st_mtime_ns for path in out.glob("*.tok")}
    assert len(done) == 3
    assert "other text or flags" in refused("prepare", *argv, "--dedup=exact")
    prepare(corpus, output_dir=out, **how)
    assert {path: path.stat().st_mtime_ns for path in done} == done
    assert shards(out) == shards(prepare(corpus, output_dir=tmp_path / "whole", **how))
    jsonl(corpus / "a.jsonl", texts(60, 5))
    assert "already exists" in refused("prepare", *argv)


def test_a_share_needs_a_number_of_shares(corpus, tmp_path, refused):
    for more in ([], ["--num_tasks=2"]):
        argv = corpus, f"--output_dir={tmp_path}/out", "--task_id=2", *more
        assert "--task_id 2 needs a --num_tasks" in refused("prepare", *argv)


@pytest.mark.parametrize("count", [2, 7, 300])
def test_a_files_parts_add_up_to_it(corpus, count):
    titled = (
        f" = Title {n} = \n\n{text}.\n\n{text}!\n\n" for n, text in enumerate(texts(40, 0, 9))
    )
    (corpus / "titled.txt").write_text("".join(titled), newline="\r\n")
    (corpus / "array.jsonl").write_text(json.dumps([{"text": each} for each in texts(9)], indent=1))
    (corpus / "d.jsonl.gz").rename(corpus / "compressed.jsonl")
    for path in corpus.iterdir():
        whole, parts = (
            [
                list(document.paragraphs)
                for number in range(each)
                for document in read_documents(path, "auto", "text", part=Part(number, each))
            ]
            for each in (1, count)
        )
        if count == 300:  # A part that is shorter than a document has to cut it.
            whole, parts = ([line for lines in each for line in lines] for each in (whole, parts))
        assert whole and parts == whole, path


def test_an_error_in_a_part_says_where_it_is(how, tmp_path, refused):
    text = jsonl(tmp_path / "a.jsonl", texts(100))
    text.write_text(text.read_text() + "{broken\n")
    message = refused("prepare", text, *flags(output_dir=tmp_path / "out", **how))
    byte, line = re.search(r"a\.jsonl from byte ([\d,]+), line (\d+)", message).groups()
    assert text.read_text()[int(byte.replace(",", "")) :].split("\n")[int(line) - 1] == "{broken"
    assert not os.listdir(tmp_path / "out")


def test_globs_web_servers_and_pipes_are_read(corpus, how, tmp_path, refused):
    def documents(text, name):
        out = prepare(text, output_dir=tmp_path / name, **how | {"test_fraction": 0})
        return sorted(stored(out, "training"))

    assert documents(f"file://{corpus}/*.parquet", "glob") == sorted(texts(60, 1))
    assert "does not exist" in refused(
        "prepare", f"file://{corpus}/*.csv", "--output_dir", tmp_path
    )
    handler = partial(SimpleHTTPRequestHandler, directory=corpus)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        assert documents(f"{site}/b.parquet", "parquet") == sorted(texts(60, 1))
        assert documents(f"{site}/d.jsonl.gz", "gzip") == sorted(texts(20))
        server.shutdown()
    os.mkfifo(pipe := tmp_path / "pipe")
    content = (corpus / "a.jsonl").read_bytes()
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert documents(pipe, "piped") == sorted(texts(60))


def test_dedup_keeps_the_first_of_each_documents_copies(how, tmp_path, printed, monkeypatch):
    monkeypatch.setattr(dedup, "BUCKET_BYTES", 200_000)
    monkeypatch.setattr(chunks, "SMALLEST_CHUNK", 50_000)
    rng, originals = random.Random(0), texts(300, words=200)
    near = [edited(text, 2, rng) for text in originals[100:200]]
    related = [
        " ".join(a.split()[:50] + b.split())
        for a, b in zip(originals, texts(50, 1, 150), strict=False)
    ]
    text = jsonl(tmp_path / "a.jsonl", originals + originals[:100] + near + related)
    for kind, kept in (("none", originals[:100] + near), ("exact", near), ("near", [])):
        argv = flags(output_dir=tmp_path / kind, dedup=kind, **how | {"test_fraction": 0})
        report = printed("prepare", text, *argv)
        assert Counter(stored(tmp_path / kind, "training")) == Counter(originals + kept + related)
        assert kind == "none" or f"removed {200 - len(kept)} duplicate documents" in report
    out = prepare(text, output_dir=tmp_path / "split", dedup="near", **how)
    assert stored(out, "test") and set(stored(out, "test")) <= set(originals + related)
    assert max(Counter(stored(out, "test") + stored(out, "training")).values()) == 1


@pytest.mark.parametrize(("sample", "changes"), [(100_000, 5), (1 << 20, 1), (1 << 20, 9)])
def test_no_near_copy_of_held_out_text_is_trained_on(
    how, tmp_path, printed, monkeypatch, sample, changes
):
    monkeypatch.setattr(plan, "SAMPLE_BYTES", sample)
    rng, originals = random.Random(0), texts(600)
    planted = {text: edited(text, changes, rng) for text in originals[::2]}
    everything = rng.sample([*originals, *planted.values()], 900)
    argv = flags(output_dir=tmp_path / "out", **how | {"test_fraction": 0.3})
    report = printed("prepare", jsonl(tmp_path / "a.jsonl", everything), *argv)
    training, test = (set(stored(tmp_path / "out", split)) for split in ("training", "test"))
    assert not [pair for pair in planted.items() if test & {*pair} and training & {*pair}]
    assert len(test) > 15 and "near copies in the training text" in report
    # Only a document whose near copy is trained on is in neither.
    lost = set(everything) - training - test
    assert lost and lost == {
        a for pair in planted.items() for a in {*pair} - training if training & {*pair}
    }


@pytest.mark.parametrize("script", ["plain", "chinese"])
def test_near_copies_are_found_in_lines_and_in_text_without_spaces(script):
    lines = texts(9, words=30)
    if script == "chinese":
        lines = ["".join(chr(0x4E00 + int(word[1:])) for word in line.split()) for line in lines]
    held_out = HeldOut([Passage("\n".join(lines[:6]), "auto", 0, 0, 0)])
    quoted = f"{lines[7]} “{lines[2][1:].upper()}”, {lines[8]}"
    copied = held_out.copied_in([Passage(quoted, "auto", 1, 1, 1)])
    assert [each.text.split("\n") for each in held_out.without(copied)] == [lines[:2], lines[3:6]]


def test_a_log_shows_progress_and_the_time_left(corpus, how, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(workers, "_QUIET_BYTES", 1)
    prepare(corpus, output_dir=tmp_path / "out", **how)
    log = capsys.readouterr().err
    assert re.search(r"(?m)^tokenising: 100% after [\d:]+, [\d:]+ left$", log) and "\r" not in log


@pytest.mark.slow
def test_ray_gives_the_same_shards(corpus, how, tmp_path, monkeypatch):
    # Ray must keep to the loopback address. It would report even that its reports are off, and
    # without this file it would ask the clouds' metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "nowhere")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    pytest.importorskip("ray")
    address, how["dedup"] = f"127.0.0.1:{(port := free_port())}", "near"
    start = [sys.executable, "-um", "ray.scripts.scripts", "start", "--head", "--block"]
    start += ["--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=2"]
    start += ["--object-store-memory=100000000", "--include-dashboard=false"]
    monkeypatch.chdir(corpus.parent)
    with open("ray.log", "w") as log, subprocess.Popen(start, stdout=log, cwd="/") as head:
        try:
            until(lambda: "runtime started" in (tmp_path / "ray.log").read_text() or head.poll())
            prepare("text", output_dir="out", ray_address=address, **how)
        finally:
            head.terminate()
    assert shards(tmp_path / "out") == shards(prepare(corpus, output_dir=tmp_path / "one", **how))

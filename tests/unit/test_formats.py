"""Every way of storing the same records gives the same text, and a bad file is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import ROOT

from codistill.data.shards.reader import find_shards
from codistill.data.text.documents import find_text_files, read_documents
from codistill.data.text.records import read_records
from codistill.errors import InputError
from codistill.storage import files

TEXTS = ["The café’s door was shut.", '"Who?" she asked, twice; no\tanswer.', "One,\n\ntwo.", "End"]
HUGE = ("Word " * 999 + "\n") * 300
RECORDS = [{"id": n, "url": f"https://example.org/{n}", "text": t} for n, t in enumerate(TEXTS)]


def delimited(delimiter=",", header=("id", "url", "text"), records=RECORDS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *map(dict.values, records)])
    return out.getvalue().encode()


def columnar(writer, records=RECORDS):
    table, out = pa.Table.from_pylist(records), io.BytesIO()
    with writer(out, table.schema) as file:
        file.write_table(table, 3)
    return out.getvalue()


STORED = {
    "a.parquet": columnar(pq.ParquetWriter),
    "file.arrow": columnar(pa.ipc.new_file),
    "stream.arrow": columnar(pa.ipc.new_stream),
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "a.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=2).encode(),
    "a.csv": delimited(),
    "a.tsv": delimited("\t"),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def texts(*paths, key="text"):
    found = find_text_files(paths, exclude=ROOT / "nowhere")
    documents = (each for file in found for each in read_documents(file, "auto", key))
    return [text for document in documents for text in document.paragraphs]


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", STORED)
def test_each_format_is_read_by_name_by_content_and_from_a_pipe(tmp_path, name, suffix):
    content = COMPRESSORS[suffix](STORED[name])
    saved(tmp_path / "named" / f"{name}{suffix}".upper(), content)
    assert texts(tmp_path / "named") == TEXTS
    assert texts(saved(tmp_path / "misnamed.gz", content)) == TEXTS
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert texts(pipe) == TEXTS


@pytest.mark.parametrize("name", STORED)
def test_records_have_all_columns_or_those_asked_for(tmp_path, name):
    path = saved(tmp_path / name, STORED[name])
    kind = str if name.endswith("sv") else int
    assert list(read_records(path)) == [record | {"id": kind(record["id"])} for record in RECORDS]
    assert list(read_records(path, columns=["TEXT"])) == [{"TEXT": text} for text in TEXTS]
    assert texts(path, key="url") == [record["url"] for record in RECORDS]
    with pytest.raises(InputError, match=rf"{name}.*'body' \(it has id, url, text\).*--text_key"):
        texts(path, key="body")


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", [name for name in STORED if not name.endswith("sv")])
def test_a_file_cut_short_is_named(tmp_path, name, suffix):
    with pytest.raises(InputError, match=name):
        texts(saved(tmp_path / f"{name}{suffix}", COMPRESSORS[suffix](STORED[name])[:-13]))


@pytest.mark.parametrize(
    "content",
    [
        delimited(";"),
        delimited("|"),
        delimited(header=("ID", "Url", " Text ")),
        delimited(header=("", "", "text")),
        b"Export of 3 May, final\n\n" + delimited(";"),
        b"Text,,\n,,\n" + delimited() + b",,\n\n",
        b"sep=;\n" + delimited(";"),
        delimited(records=RECORDS[:2]) + b"\n" + delimited(records=RECORDS[2:]),
        delimited(header=["text"], records=[{"text": text} for text in TEXTS]),
        delimited().decode().encode("utf-8-sig"),
    ],
    ids=lambda content: ascii(content[:14]),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert texts(saved(tmp_path / "a.csv", content)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"Open\n2\t"Hi," I said.\n', ['"Open', '"Hi," I said.']),
        ("a.csv", 'id, text\n1, "One, two."\n', ["One, two."]),
        ("a.csv", "text\nOne, two.\nThree.\n", ["One, two.", "Three."]),
        ("a.csv", ",text\n0,One.\n1,text\n2,Two.", ["One.", "text", "Two."]),
        ("a.csv", 'id,text\n1,"' + HUGE + '"', [HUGE]),
        ("a.txt", "Image, text, music.\nA book.\n", ["Image, text, music.", "A book."]),
        ("a.txt", "[1] A note.\n", ["[1] A note."]),
        ("a.json", '["One.", "Two."]', ["One.", "Two."]),
        ("a.json", '{\n "text": "One."\n}\n{\n "text": "Two."\n}', ["One.", "Two."]),
    ],
    ids=["quotes", "spaces", "column", "index", "huge", "prose", "note", "strings", "objects"],
)
def test_awkward_files(tmp_path, name, content, expected):
    assert texts(saved(tmp_path / name, content)) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "indented.json", "a.csv"])
@pytest.mark.parametrize("size", [1, 7])
def test_records_may_span_blocks(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(files, "_BLOCK", size)
    assert texts(saved(tmp_path / name, STORED[name])) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.csv", "id,kind,body\n1,text,One.\n2,text,Two.", "it has id, kind, body"),
        ("a.csv", "A title\nid;body\n1;One.\n2;Two.", "it has id, body"),
        ("a.csv", "text,text\nOne.,Two.", "several columns are named 'text'"),
        ("a.csv", "id,text\n1,One.\n2,Two, three.", "line 3: the row has 3 field"),
        ("a.csv", 'id,text\n1,One.\n2,"Cut\nsho', "line 3: unexpected end"),
        ("a.json", '[\n{"text": "One."},\n{"text": "Two."}', "line 3: the array is not closed"),
        ("a.json", '[\n{"text": "One."},\n{text}]', "line 3: not JSON"),
        ("a.json", "[\n" + '{"a":' * 10**5, "line 2: nesting is too deep"),
        ("a.parquet", columnar(pq.ParquetWriter, [{"text": [1, 2]}]), "row 1: no string"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("a.parquet", "", "cannot read"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, phrase):
    with pytest.raises(InputError, match=f"{name}.*{phrase}|{phrase}.*{name}"):
        texts(saved(tmp_path / name, content))


def test_without_pyarrow_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"a.parquet needs pyarrow.*codistill\[arrow\]"):
        texts(saved(tmp_path / "a.parquet", STORED["a.parquet"]))


def test_a_saved_dataset_gives_only_its_data(tmp_path, caplog):
    saved(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    for split in (tmp_path / "train", tmp_path / "test"):
        saved(split / "state.json", '{"_data_files": [{"filename": "data-0.arrow"}]}')
        saved(split / "dataset_info.json", '{"citation": ""}')
        saved(split / "data-0.arrow", STORED["stream.arrow"])
        saved(split / "cache-1f.arrow", STORED["stream.arrow"])
    assert texts(split) == texts(*split.iterdir()) == TEXTS
    assert not caplog.messages
    assert texts(tmp_path) == TEXTS * 2
    assert "reading every split" in caplog.text
    (split / "data-0.arrow").unlink()
    with pytest.raises(InputError, match=r"data-0\.arrow does not exist"):
        texts(split)


@pytest.mark.parametrize(
    ("kind", "contents"),
    [
        ("Megatron", {"a_text_document.idx": b"MMIDIDX\0\0", "a_text_document.bin": b"a\0" * 99}),
        (
            "MosaicML",
            {"index.json": '{"shards": [{"column_encodings": []}]}', "shard.0.mds.zstd": "Text."},
        ),
    ],
)
def test_other_trainers_files_are_refused_by_name(tmp_path, caplog, kind, contents):
    paths = [saved(tmp_path / name, content) for name, content in contents.items()]
    for path in (tmp_path, *paths):
        with pytest.raises(InputError, match=kind):
            texts(path)
    for path in (tmp_path, paths[1]):
        with pytest.raises(InputError, match=kind):
            find_shards(str(path))
    saved(tmp_path / "a.csv", delimited())
    assert texts(tmp_path) == TEXTS
    assert kind in caplog.text


@pytest.fixture
def samples(corpus):
    if not (folder := corpus.parent / "samples").exists():
        pytest.skip("the sample files are absent")
    return folder


@pytest.mark.parametrize(
    "name", ["hf.parquet", "hf_arrow", "pyarrow_zstd.parquet", "pyarrow_file.arrow", "pile"]
)
def test_files_from_real_writers(samples, name):
    lines = (samples / "expected.jsonl").read_bytes().splitlines()
    assert texts(samples / name) == [json.loads(line)["text"] for line in lines]


@pytest.mark.parametrize("name", ["mds_text", "mds_text_zstd", "mds_tokens", "megatron"])
def test_real_files_of_other_trainers(samples, name):
    kind = "Megatron" if name == "megatron" else "MosaicML"
    for path in (samples / name, *(samples / name).iterdir()):
        with pytest.raises(InputError, match=kind):
            texts(path)
    with pytest.raises(InputError, match=kind):
        find_shards(str(samples / name))

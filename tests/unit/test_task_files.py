"""Task files as they are published and typed, and folders of them."""

import gzip
import json
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
from conftest import WORDS
from labelled import write_pairs, write_table, write_task

from codistill.data.tokenizer.finding import find_vocabulary
from codistill.errors import InputError
from codistill.experiments.suite import read_suite
from codistill.finetuning.config import QUICK_TASKS, FinetuneConfig, SuiteConfig, TaskConfig
from codistill.finetuning.rows import _enough, encode_texts
from codistill.finetuning.tasks import Split, read_task


@pytest.fixture
def read(tmp_path):
    def task(name, text, held_out=None, **options):
        for path, content in ((tmp_path / name, text), (tmp_path / f"e{name}", held_out or text)):
            path.write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
        files = {"train_file": tmp_path / name, "eval_file": tmp_path / f"e{name}"}
        return read_task(TaskConfig(**files, **options))

    return task


def test_a_byte_order_mark_and_a_quote_that_never_closes(read):
    task = read(
        "a.tsv",
        "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n"
        '1\t7\t8\tIt rained.\t"It was wet.\n0\t9\t10\tShe said "no" twice.\tHe left.\n'
        '1\t11\t12\t"Go," he said.\tHe said go."\n',
    )
    assert (task.kind, task.train.labels) == ("classification", ["1", "0", "1"])
    assert task.train.texts[0] == ["It rained.", '"It was wet.']
    assert task.train.texts[2] == ['"Go," he said.', 'He said go."']


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "text,label\nTea,1\nCafé,0\n"),
        ("a.jsonl", '\n{"text": "Tea", "label": 1}\n{"text": "Café", "label": 0}'),
        ("a.txt", "Tea O\n\nCafé B-LOC\n"),
    ],
)
def test_the_encoding_is_utf_8_or_what_the_flags_say(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(text.encode("cp1252"))

    def last_text(**options):
        return read_task(TaskConfig(train_file=path, eval_file=path, **options)).eval.texts[-1]

    with pytest.raises(InputError, match=f"{name}, line 3: the byte 0xe9 .* --encoding"):
        last_text()
    assert last_text(encoding="cp1252") == ["Café"]
    assert last_text(encoding_errors="replace") == ["Caf\ufffd"]
    with pytest.raises(InputError, match="--encoding klingon is not a known"):
        last_text(encoding="klingon")


def test_spare_columns_around_scores(read):
    rows = "0\tnews\t2012\tA dog ran.\tA cat sat.\t1.500\n1\tforum\t2013\tYes.\tNo.\t5.000\n"
    task = read("a.tsv", f"index\tgenre\tyear\tsentence1\tsentence2\tscore\n{rows}")
    assert (task.metric, task.train.labels) == ("spearman", [1.5, 5.0])
    assert "regression of 'sentence1' and 'sentence2' by 'score'" in task.describe()


def test_quoted_fields_and_repeated_rows_are_kept(read):
    task = read("a.csv", 'text,category\n"Lost,\n""gone""",card\nNA,None\nNA,None\n')
    assert task.train.texts == [['Lost,\n"gone"'], ["NA"], ["NA"]]
    assert task.label_names == ["None", "card"]


@pytest.mark.parametrize("name", ["a.conll", "a.test.annotated"])
def test_a_lone_tab_ends_a_sentence_and_a_hashtag_is_a_word(read, name):
    task = read(name, '#tbt\tO\nNew\tB-loc\nYork\tI-loc\n\t\n#\tO\n"\tO\n\nLast\tO')
    assert task.train.texts == [["#tbt", "New", "York"], ["#", '"'], ["Last"]]
    assert (task.metric, task.label_names) == ("f1", ["B-loc", "I-loc", "O"])


def test_conll_2003_has_its_entities_last(read):
    text = "-DOCSTART- -X- -X- O\n\nEU NNP B-NP B-ORG\nvotes VBZ B-VP O\n"
    assert read("a.txt", text).train.labels == [["B-ORG", "O"]]
    assert read("a.txt", text, label_column="2").train.labels == [["NNP", "VBZ"]]


def test_conllu_comments_ranges_and_empty_nodes(read):
    words = [("1-2", "can't", "_"), ("1", "ca", "AUX"), ("2", "n't", "PART")]
    words += [("2.1", "go", "VERB"), ("3", "10 000", "NUM")]
    lines = ("\t".join([number, form, "_", tag, *"_" * 6]) for number, form, tag in words)
    task = read("a.conllu.gz", "# newdoc\n# text = can't\n#note\n" + "\n".join(lines) + "\n\n")
    assert task.train.texts == [["ca", "n't", "10 000"]]
    assert (task.metric, task.train.labels) == ("accuracy", [["AUX", "PART", "NUM"]])


def test_parquet_keeps_the_names_of_numbered_labels(tmp_path):
    features = {"ner_tags": {"feature": {"names": ["O", "B-x", "I-x"]}}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    columns = {"id": ["0"], "tokens": [["a", "b"]], "pos_tags": [[5, 6]], "ner_tags": [[1, 0]]}
    pyarrow.parquet.write_table(
        pyarrow.table(columns, metadata=about), path := tmp_path / "a.parquet"
    )
    task = read_task(TaskConfig(train_file=path, eval_file=path))
    assert (task.label_names, task.train.labels) == (["O", "B-x", "I-x"], [["B-x", "O"]])


def test_numbered_labels_keep_their_order_and_can_be_named(read):
    rows = "".join(f'{{"text": "a b", "label": {n}}}\n' for n in (10, 2.0, '"2"', '"2.00e+00"'))
    assert read("a.jsonl", rows).label_names == ["2", "10"]
    named = read("a.csv", "text,label\na,1\nb,0\n", label_names=("no", "yes"))
    assert named.train.labels == ["yes", "no"]


def test_a_label_that_training_lacks_is_reported(read, caplog):
    task = read("a.csv", "text,label\na,x\nb,y\n", "text,label\nc,x\nd,z\n")
    assert task.eval.labels == ["x", "z"] and "lacks (z); their 1 count as wrong" in caplog.text


def test_likely_slips_are_reported_and_kept(read, caplog):
    task = read("a.csv", "text,label\n" + "a,café\nb,cafe\u0301\nc,tea\n" * 30 + ",n/a\n")
    assert task.label_names == ["café", "n/a", "tea"] and len(task.train.texts) == 91
    assert "have an empty text: 91" in caplog.text and "stray labels: 'n/a' (1)" in caplog.text


def test_a_pair_keeps_its_order_whatever_the_columns_order(read):
    task = read("a.csv", "label,hypothesis,premise\nx,b,a\ny,d,c\n")
    assert task.train.texts == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(
    ("name", "text", "phrase"),
    [
        ("a.csv", "text,label\n", "a.csv has no rows"),
        ("a.csv", "text,label\na,x\nb,\n", "a.csv, row 2: expected one label"),
        ("a.csv", "text,label\n,x\n,y\n", "every row has an empty text"),
        ("a.csv", "text,label\na,x\nb,x\n", "every row has the same 'label'"),
        ("a.csv", "text,colour,size\na,x,1\nb,y,2\n", "name it with --label_column"),
        ("a.csv", "title,body,more,label\na b,c d,e f,x\ng h,i j,k l,y\n", "with --text_column"),
        ("a.csv", 'text,label\na,"x,y"\nb,x\nc,y\n', "several labels, as in 'x,y'"),
        ("a.csv", "text,label\na,x|y\nb,y|z\nc,x|z\n", "several labels"),
        ("a.tsv", "text\tlabel\na\t2,7\nb\t2\nc\t7\n", "several labels"),
        ("a.jsonl", '{"text": "a", "labels": ["x", "y"]}\n{"text": "b", "labels": []}', "several"),
        ("a.csv", "text;score\na;1.200\nb;950\n", "give --decimal"),
        ("a.csv", 'text,label\n"a,x\nb,y\nc",x\nd,y\n', "look like 3 rows"),
        ("a.csv", "text,rude,sad\na,0,1\nb,1,1\n", "a row cannot have several labels"),
        ("a.csv", "word,tag\nRome,B-loc\nfell,O\n", "tags one word a row"),
        ("a.conll", "dogs NNS dog\nran VBD run\n", "name it with --label_column"),
        ("a.csv", "text,label\n" + "a,0\nb,1\n" * 20 + "c,0.5\n", "'0.5', which may be classes"),
        ("a.csv", "text,score\na,1.5\nb,n/a\nc,2.5\n", "row 2: expected a score, but found 'n/a'"),
        ("a.csv", 'text,score\na,"1,200"\nb,"2,500"\n', "give --decimal"),
        ("a.tsv", "text\tlabel\na\tx\nb\tc\ty\nd\tx\n", "line 3: the row has 3 field(s)"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "it has 2 words but 1 tags"),
        ("a.conll", "a\tO\nb\nc\tB-x\n", "line 2: expected 2 fields"),
    ],
)
def test_a_faulty_or_unclear_file_is_refused(read, name, text, phrase):
    with pytest.raises(InputError) as refusal:
        read(name, text)
    assert phrase in str(refusal.value)


@pytest.mark.parametrize("before", [0, 10_001])
@pytest.mark.parametrize("row", ["{text}\t{label}\n", "{label}\t{text}\n"])
def test_in_a_tsv_quotes_do_not_join_rows(read, row, before):
    texts = ["plain"] * before + ['"Open', "between", 'close"', "last"]
    rows = [row.format(text=text, label=n % 2) for n, text in enumerate(texts)]
    task = read("a.tsv", row.format(text="text", label="label") + "".join(rows))
    assert task.train.texts == [[text] for text in texts]


def test_a_tsv_that_pandas_quoted_keeps_its_line_breaks(read):
    task = read("a.tsv", 'text\tlabel\n"one\n""two"""\tx\nthree\ty\n')
    assert task.train.texts == [['one\n"two"'], ["three"]]
    assert "quotes carry 1 field(s) over several lines" in task.train.about


def test_flags_overrule_the_dialect(read):
    text = 'text:label\n"a, b":x\nc, d":y\n'
    assert read("a.csv", text, delimiter=":", quoting="none").train.texts[0] == ['"a, b"']
    task = read("a.tsv", "so good\tx\nso bad\ty\n", delimiter="tab", header=False)
    assert task.train.labels == ["x", "y"]


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ("yes no maybe - yes", "maybe no yes"),
        ("0 1 2 -1 0", "0 1 2"),
        ("0 1 " * 9 + "-1", "0 1"),
        ("-1 0 1", "-1 0 1"),
        ("-1 1", "-1 1"),
        ("-2 -1 0 1 2", "-2 -1 0 1 2"),
        ("+ - 0", "+ - 0"),
    ],
)
def test_rows_with_no_agreed_label_are_left_out(read, caplog, labels, kept):
    text = "text,label\n" + "".join(f"a,{label}\n" for label in labels.split())
    task = read("a.csv", text)
    assert task.label_names == kept.split()
    assert task.eval.labels == [label for label in labels.split() if label in task.label_names]
    assert ("1 row(s) are left out" in caplog.text) == (set(kept.split()) != set(labels.split()))
    assert set(read("a.csv", text, skip_labels=("",)).label_names) == set(labels.split())


@pytest.mark.parametrize("labels", [("0", "1", "57"), ("0.5", "1.5", "2.0"), ("x", "y", "")])
def test_a_row_of_totals_is_named_and_left_out(read, caplog, labels):
    task = read("a.csv", "text,label\na,{}\nb,{}\nTotal,{}\n".format(*labels))
    assert len(task.train.texts) == 2 and "is left out as totals" in caplog.text


def test_a_sum_is_known_in_any_language(read):
    rows = "".join(f"a;{n},5\n" for n in range(6))
    assert read("a.csv", f"text;score\n{rows}Summe;18,0\n").train.labels[-1] == 5.5


def test_a_stray_label_is_named_and_can_be_left_out(read, caplog):
    text = "text,label\n" + "a,0\nb,1\n" * 4 + "c,unsure\n" * 2
    assert len(read("a.csv", text).label_names) == 3 and "'unsure' (2)" in caplog.text
    assert read("a.csv", text, skip_labels=("unsure",)).label_names == ["0", "1"]


@pytest.mark.parametrize(
    ("values", "options", "scores"),
    [
        (["1,200", "950.5"], {}, [1200, 950.5]),
        (["1.200", "950,5", "1.000,25"], {}, [1200, 950.5, 1000.25]),
        (["1,5", "1", "5"], {}, [1.5, 1, 5]),
        (["1\u202f200,5", "−0,250"], {}, [1200.5, -0.25]),
        (["$1,200.50", "$3"], {}, [1200.5, 3]),
        (["12.5%", "50%"], {}, [0.125, 0.5]),
        (["1,200", "2,500"], {"decimal": "point"}, [1200, 2500]),
        (["1,200", "2,500"], {"decimal": "comma"}, [1.2, 2.5]),
    ],
)
def test_a_columns_numbers_are_read_in_one_way(read, values, options, scores):
    text = "text\tlabel\n" + "".join(f"a\t{value}\n" for value in values)
    assert read("a.tsv", text, **options).train.labels == scores


@pytest.mark.parametrize("tags", ["B-x M-x E-x O", "B-x L-x U-x O", "B-x I-x MISC O", "x O O O"])
@pytest.mark.parametrize("form", ["conll", "jsonl", "spaces", "printed"])
def test_entities_have_f1_in_every_scheme_and_format(read, tags, form):
    words, tags = ["a", "it's", "c", "d"], tags.split()
    name, text = {
        "conll": ("a.conll", "".join(f"{w} {t}\n" for w, t in zip(words, tags, strict=True))),
        "jsonl": ("a.jsonl", json.dumps({"tokens": words, "tags": tags})),
        "spaces": ("a.csv", "tokens,tags\n" + f"{' '.join(words)},{' '.join(tags)}\n" * 2),
        "printed": ("a.tsv", "tokens\ttags\n" + f"{words}\t{tags}\n" * 2),
    }[form]
    task = read(name, text)
    assert (task.metric, task.train.texts[0], task.train.labels[0]) == ("f1", words, tags)


@pytest.mark.parametrize("name", ["a.conll", "a.tsv", "a.txt"])
@pytest.mark.parametrize(
    ("top", "row"),
    [
        ("#\thttp://example.org [2009]\n", "{n}\t{word}\t{tag}\t{nested}"),
        ("", "{n}\t{word}\t{tag}\tO"),
        ("", "{n}\t{word}\t{tag}\tB-OTHderiv"),
        ("text\tlabel\n", "{word}\t{tag}"),
        ("", "{tag}\t{word}"),
        ("", "{word} {tag} 0.9{n}"),
        ("word\ttag\n", "{word}\t{tag}"),
        ("TOKEN POS NER\n\n", "{word} NN {tag}"),
        ("Wort\tEtikett\n", "{word}\t{tag}"),
        ("id\ttoken\tlabel\n", "{n}\t{word}\t{tag}"),
    ],
)
def test_the_words_and_entities_are_found_among_conlls_columns(read, name, top, row):
    cells = [("Bayern", "B-ORG", "B-LOC"), ("in", "O", "O"), ("Rom", "B-LOC", "O")]
    lines = [row.format(n=n, word=w, tag=t, nested=i) for n, (w, t, i) in enumerate(cells, 1)]
    train = read(name, top + ("\n".join(lines) + "\n\n") * 12).train
    assert train.texts == [["Bayern", "in", "Rom"]] * 12
    assert train.labels == [["B-ORG", "O", "B-LOC"]] * 12


def test_a_table_without_a_header_keeps_its_first_row(read):
    rows = "so good,pos\nso bad,neg\nquite good,pos\n"
    task = read("a.csv", rows, "not so bad,pos\nbad too,neg\n")
    assert (task.train.labels, task.eval.labels) == (["pos", "neg", "pos"], ["pos", "neg"])
    assert read("a.tsv", "so good\t4.5\nso bad\t1.0\n").train.labels == [4.5, 1.0]


def test_cola_has_no_header_and_a_metric_of_its_own(tmp_path):
    (folder := tmp_path / "CoLA").mkdir()
    rows = "gj04\t1\t\tWe ran.\ngj04\t0\t*\tRan we it.\nks08\t1\t\tThey sat down.\n"
    for name in ("train.tsv", "dev.tsv"):
        (folder / name).write_text(rows)
    with pytest.raises(InputError, match=r"'2' \('1'\).*--label_column"):
        read_suite(SuiteConfig(tasks=tmp_path))
    (folder / "task.toml").write_text("label_column = 2\nheader = false")
    task = read_suite(SuiteConfig(tasks=tmp_path))["CoLA"]
    assert (task.train.texts[0], task.train.labels) == (["We ran."], ["1", "0", "1"])
    assert "2 labels: '0' (1), '1' (2); 3 rows" in task.describe()
    assert task.describe().endswith("by matthews_correlation")


@pytest.mark.parametrize("side", ["right", "left"])
def test_only_the_kept_end_of_a_long_text_is_encoded(assets, side):
    vocabulary = find_vocabulary(assets / "phase1")
    vocabulary = replace(vocabulary, settings=vocabulary.settings | {"truncation_side": side})
    text, whole = " ".join(WORDS * 50), vocabulary.model_tokenizer()
    assert len(_enough(text, whole, 32, side)) < 2000 < len(text)
    ids = whole.encode(text).ids
    kept = [*ids[:31], ids[-1]] if side == "right" else [ids[0], *ids[-31:]]
    assert encode_texts(Split(assets, [[text]], []), vocabulary, 32, True)[0].ids == kept


def test_a_folder_of_tasks(tmp_path):
    train, dev = write_task(tmp_path / "SST-2", "classes")
    for spare in ("test.csv", "original_train.csv", "._train.csv", "dev_ids.csv"):
        (tmp_path / "SST-2" / spare).write_text("index\n1\n")
    write_pairs(tmp_path / "blimp" / "data")
    (tmp_path / ".git").mkdir()
    suite = read_suite(SuiteConfig(tasks=tmp_path, max_pairs=4))
    assert list(suite) == ["SST-2", "blimp"]
    assert (suite["SST-2"].train.path, suite["SST-2"].eval.path) == (train, dev)
    assert list(map(len, suite["blimp"].paradigms.values())) == [4, 4]
    assert list(read_suite(SuiteConfig(tasks=tmp_path, only=("sst2",)))) == ["SST-2"]
    with pytest.raises(InputError, match="has no task blimb; did you mean blimp"):
        read_suite(SuiteConfig(tasks=tmp_path, only=("blimb",)))


def test_the_quick_suite_is_short_unless_a_length_is_given(tmp_path):
    quick = SuiteConfig(tasks=tmp_path, quick=True)
    write_task(tmp_path / "own", "classes")
    with pytest.raises(InputError, match="name your own with --only"):
        read_suite(quick)
    write_task(tmp_path / QUICK_TASKS[0], "classes")
    assert list(read_suite(quick)) == [QUICK_TASKS[0]]
    assert quick.shortened(FinetuneConfig()).steps(32_000) < 1000
    assert quick.shortened(FinetuneConfig(num_train_epochs=1)).steps(32_000) == 1000


def test_task_toml_settles_what_is_unclear(tmp_path):
    rows = [{"a": "x y", "b": "z", "c": "1"}, {"a": "y x", "b": "w", "c": "2"}]
    for name in ("one", "two"):
        write_table(tmp_path / "own" / f"{name}.csv", rows)
    files = 'train_file = "one.csv"\neval_file = "two.csv"\n'
    for text, phrase in {
        "": "has no file named train; set train_file in",
        files: "--label_column.* put such flags in .*task.toml",
        f"{files}label = 'c'": "unknown key label",
        f"{files}task_type = 'ranking'": "task_type must be one of",
        "format = 2": "reads only format 1",
        files.replace("two", "one"): "cannot be both trained and evaluated on",
    }.items():
        (tmp_path / "own" / "task.toml").write_text(text)
        with pytest.raises(InputError, match=phrase):
            read_suite(SuiteConfig(tasks=tmp_path))
    settings = 'text_column = ["b", "a"]\nlabel_column = "c"\ntask_type = "regression"'
    (tmp_path / "own" / "task.toml").write_text(files + settings)
    train = read_suite(SuiteConfig(tasks=tmp_path))["own"].train
    assert (train.texts[0], train.labels) == (["z", "x y"], [1.0, 2.0])

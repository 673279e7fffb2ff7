# ruff: noqa: RUF001
import gzip
import json
import textwrap
from array import array
from random import Random

import pytest
from conftest import documents

from codistill.data.prepare.pairs import Span, make_pairs
from codistill.data.text.documents import find_text_files, read_documents, sentences_of
from codistill.data.text.sentences import split_sentences
from codistill.errors import InputError
from codistill.storage.files import Encoding

TEXTS = documents(3, sentences=12)
ALL = [sentence for document in TEXTS for sentence in document]


def read(path, content, layout="auto", encoding=None, errors="strict"):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sentences_in(path, layout, "text", Encoding(encoding, errors))


def sentences_in(path, *how):
    return [sentences_of("\n".join(text), layout) for text, layout, _ in read_documents(path, *how)]


def paragraphs_in(path):
    return [each for text, *_ in read_documents(path, "auto", "text") for each in (*text, None)]


def paragraphs(document):
    return [" ".join(document[first : first + 4]) for first in range(0, len(document), 4)]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. Knightley met Dr. J. R. Perry at No. 4.", "It was 3.5 miles, e.g. an hour."],
        ['"Is it you?" she asked.', '"Yes!"', "So did I.", "(He left.)", "Then... nothing"],
        ["It is in the U.S. Army .", "It weighs 0 @.@ 7 kg ."],
        ["all in small letters.", "and so is this."],
        ["你好。", "今天好吗？", "很好！"],
    ],
)
def test_sentence_splitting(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


SCRIPTS = {
    "hindi": ["राम सुबह बाज़ार गया।", "iPhone बहुत महँगा था।", "वह घर लौट आया।"],
    "typed danda": ["राम सुबह बाज़ार गया |", "वह घर लौट आया|", "फिर वह सो गया |"],
    "sanskrit": ["धर्मक्षेत्रे कुरुक्षेत्रे।", "किमकुर्वत सञ्जय ॥ १ ॥", "सञ्जय उवाच।"],
    "urdu": ["وہ بازار گیا۔", "کیا تم آؤ گے؟", "میں گھر پر ہوں۔"],
    "amharic": ["ወደ ገበያ ሄደ።", "ትመጣለህ፧", "ቤት ነኝ።"],
    "armenian": ["Նա գնաց շուկա։", "Ես տանն եմ։", "Անձրև է գալիս։"],
    "georgian": ["ის NATO-ში მუშაობს.", "მე სახლში ვარ.", "წვიმს."],
    "burmese": ["သူ ဈေးသွားတယ်။", "မိုးရွာတယ်။", "အိမ်မှာ ရှိတယ်။"],
    "khmer": ["គាត់ទៅផ្សារ។", "ខ្ញុំនៅផ្ទះ។", "មេឃភ្លៀង។"],
    "tibetan": ["ཁོ་ཁྲོམ་ལ་ཕྱིན།", "ང་ནང་ལ་ཡོད།", "ཆར་པ་འབབ།"],
    "japanese": ["値は３．５である．", "雨が降る．", "家にいる｡"],
    "thai": [
        "เมื่อวานนี้ฉันไปตลาดกับแม่เพื่อซื้อผักและผลไม้ต่าง ๆ มาทำอาหาร",
        "วันนี้ฝนตกหนักมากจนพวกเราออกจากบ้านไม่ได้ถึง 3 ชั่วโมง",
        "พรุ่งนี้ พวกเราจะเดินทางไปเยี่ยมคุณยายที่ต่างจังหวัด",
    ],
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_labels_are_balanced_in_every_script(tmp_path, script):
    sentences = SCRIPTS[script] * 3
    found = read(tmp_path / "a.jsonl", (json.dumps({"text": " ".join(sentences)}) + "\n") * 150)
    assert found == [sentences] * 150
    spans = [
        Span([array("i", [number, at] * 4) for at in range(len(document))], number, 0, 0)
        for number, document in enumerate(found)
    ]
    labels = [pair.is_random for pair in make_pairs(spans, 64, 0.1, Random(0))]
    assert 0.45 < sum(labels) / len(labels) < 0.7


@pytest.mark.parametrize("width", [40, 10_000])
def test_the_layout_of_hindi_is_found(tmp_path, width):
    paragraph = textwrap.fill(" ".join(SCRIPTS["hindi"] * 3), width)
    assert read(tmp_path / "a.txt", f"{paragraph}\n\n" * 4) == [SCRIPTS["hindi"] * 12]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "\n\n".join(textwrap.fill(paragraph, 50) for paragraph in paragraphs(ALL)),
            [*paragraphs(ALL), None],
        ),
        ("\n\n".join(paragraphs(ALL)), [*paragraphs(ALL), None]),
        ("\n\n\n".join(map("\n".join, TEXTS)), [s for text in TEXTS for s in [*text, None]]),
        (
            " = A = \n\nOne.\n = = B = = \n<Two.\n = C = \nEnd.",
            ["One.", "<Two.", None, "End.", None],
        ),
        (
            '{"text": " A  b.\\r\\n\\n= C =\\n"}\n{"text": ""}\n{"text": "\\u00e9\\ud83d"}',
            [" A  b.\r\n\n= C =\n", None, "é", None],
        ),
        ("\n\n", []),
    ],
    ids=["wrapped", "paragraphs", "sentences", "titles", "records", "empty"],
)
def test_paragraphs_and_the_ends_of_documents(tmp_path, content, expected):
    (path := tmp_path / "a.txt").write_text(content)
    assert paragraphs_in(path) == expected


def test_an_endless_paragraph_comes_in_pieces(tmp_path):
    text = " ".join(documents(1, sentences=4000)[0])
    (path := tmp_path / "a.txt").write_text(textwrap.fill(text))
    *pieces, end = paragraphs_in(path)
    assert (" ".join(pieces), end) == (text, None)
    assert max(map(len, pieces)) < 70_000 < len(text)


def test_a_sentence_a_line_with_blank_lines_between_documents(tmp_path):
    assert read(tmp_path / "a.txt", "\n\n".join(map("\n".join, TEXTS))) == TEXTS


def test_sentences_without_punctuation_stay_lines(tmp_path):
    bare = [[sentence[:-1].lower() for sentence in document] for document in TEXTS]
    assert read(tmp_path / "a.txt", "\n\n".join(map("\n".join, bare))) == bare


@pytest.mark.parametrize("width", [50, 72, 100, 10_000])
def test_a_book_is_one_document_however_it_is_wrapped(tmp_path, width):
    book = "\n\n".join(textwrap.fill(paragraph, width) for paragraph in paragraphs(ALL))
    assert read(tmp_path / "a.txt", book) == [ALL]


def test_wrapped_text_with_no_blank_lines(tmp_path):
    (long,) = documents(1, sentences=4000)
    assert read(tmp_path / "a.txt", textwrap.fill(" ".join(long))) == [long]


def test_titles_start_documents(tmp_path):
    articles = [
        " = Title = \n \n" + "\n \n = = Part = = \n \n".join(paragraphs(text)) for text in TEXTS
    ]
    assert read(tmp_path / "a.txt", "\n \n".join(articles)) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl.gz", "wiki_00"])
def test_json_lines_hold_a_document_each(tmp_path, name):
    lines = "\n".join(json.dumps({"text": "\n\n".join(paragraphs(text))}) for text in TEXTS)
    lines += '\n\n{"text": null}\n'
    assert read(tmp_path / name, gzip.compress(lines.encode())) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    lines = ["The café’s door was shut.", "Señor Núñez knocked."]
    content = (newline.join(lines) + newline * 3).encode(encoding)
    named = None if encoding.startswith("utf-8") else encoding
    assert read(tmp_path / "a b.txt", content, encoding=named) == [lines]


RUSSIAN = ["Вчера мы долго гуляли по старому городу.", "Потом пошёл дождь, и все вернулись домой."]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_another_encoding_must_be_named(tmp_path, name, encoding):
    lines = RUSSIAN[:1] * 9
    content = {
        "a.txt": lines,
        "a.csv": ["text", *lines],
        "a.jsonl": [json.dumps({"text": line}, ensure_ascii=False) for line in lines],
    }
    content = "\n".join(content[name]).encode(encoding)
    with pytest.raises(InputError, match=f"{name}, line [12]: .* is not UTF-8; .*--encoding"):
        read(tmp_path / name, content)
    found = read(tmp_path / name, content, encoding=encoding)
    assert [line for document in found for line in document] == lines


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_not_read_as_nuls_even_when_bad_bytes_are_replaced(tmp_path, encoding):
    with pytest.raises(InputError, match="NUL bytes is not UTF-8"):
        read(tmp_path / "a.txt", "Plain words.".encode(encoding), errors="replace")
    assert read(tmp_path / "a.txt", "One stray\0 NUL.") == [["One stray\0 NUL."]]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines", [0, 3, 30_000])
@pytest.mark.parametrize("bad", [b"\xff.\nMore.", b"\xd0"])
def test_a_stray_byte_is_found_on_its_line(tmp_path, newline, lines, bad):
    content = ((RUSSIAN[0] + newline) * lines).encode("utf-8-sig") + bad
    with pytest.raises(InputError, match=f"a.gz, line {lines + 1}: the byte {bad[0]:#x} is not"):
        read(tmp_path / "a.gz", gzip.compress(content, 1), "sentences")


def test_bad_bytes_can_be_replaced_with_one_notice(tmp_path, caplog):
    content = RUSSIAN[0].encode() + b"\nOne \xff.\nTwo \xfe."
    found = read(tmp_path / "a.txt", content, "sentences", errors="replace")
    assert found == [[RUSSIAN[0], "One \ufffd.", "Two \ufffd."]]
    (line,) = caplog.messages
    assert "a.txt is read with U+FFFD" in line


def test_a_folders_text_in_another_encoding_is_not_skipped_as_binary(tmp_path):
    files = {"a": "cp1251", "b": "utf-16", "c.txt": "utf-16-le"}
    for name, encoding in files.items():
        (tmp_path / name).write_bytes(RUSSIAN[0].encode(encoding))
    assert [file.name for file in find_text_files([tmp_path], tmp_path / "out")] == list(files)


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.jsonl", '{"text": "Fine."}\n{"body": "x"}', "line 2: .*it has body.*--text_key"),
        ("a.jsonl", '{"text": "Fine."}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", '{"text": "Fine."}\n' + "[" * 10**5, "line 2: nesting is too deep"),
        ("a.jsonl", '{"text": "Fine.", "id": ' + "9" * 5000 + "}", "line 1: a number is too long"),
        ("a.txt.gz", gzip.compress(b"Cut short. " * 999)[:-9], "cannot read"),
        ("a.txt", bytes(range(256)) * 4, "line 3: the byte 0x80 is not UTF-8"),
    ],
    ids=["key", "json", "deep", "long", "gzip", "binary"],
)
def test_a_bad_file_is_named(tmp_path, name, content, phrase):
    with pytest.raises(InputError, match=phrase) as refusal:
        read(tmp_path / name, content)
    assert name in str(refusal.value)


def test_a_folder_gives_its_text_once_and_nothing_else(tmp_path):
    for name in ("a.txt", "deep/b", "README.md", ".git/config", "out/vocab.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Words.")
    (tmp_path / "picture.png").write_bytes(bytes(range(256)) * 4)
    found = find_text_files([tmp_path, tmp_path / "a.txt"], exclude=tmp_path / "out")
    assert found == [tmp_path / "a.txt", tmp_path / "deep" / "b"]


def test_linked_folders_are_read_once(tmp_path, caplog):
    for name in ("text/a.txt", "elsewhere/b.txt", "beside.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Words.")
    text = tmp_path / "text"
    links = {"link": "../elsewhere", "link2": "../elsewhere", "link/back": "../text", "up": ".."}
    for name, target in links.items():
        (text / name).symlink_to(target)
    (text / "lost").symlink_to("../unmounted")
    assert find_text_files([text], tmp_path / "out") == [text / "a.txt", text / "link" / "b.txt"]
    assert "lost (a broken link)" in caplog.text


def test_real_books_and_articles(corpus):
    (emma,) = sentences_in(corpus / "books" / "austen-emma.txt", "auto", "text")
    assert "From the expense of the child, however, he was soon relieved." in emma
    assert not any(sentence.endswith((" Mr.", " Mrs.")) for sentence in emma[:-1])
    wiki = sentences_in(corpus / "wiki" / "wikitext-2-valid.txt", "auto", "text")
    assert len(wiki) == 60

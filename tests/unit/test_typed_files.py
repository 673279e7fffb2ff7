"""Vocabularies, configs and recipes mean the same however they were saved."""

import pytest

from codistill.cli.train import parse_train_config
from codistill.data.shards.reader import training_vocabulary
from codistill.data.tokenizer.classes import wordpiece
from codistill.data.tokenizer.finding import open_vocabulary
from codistill.data.tokenizer.vocabulary import SPECIAL_TOKENS
from codistill.errors import InputError
from codistill.models.config import read_config
from codistill.storage import files

TOKENS = (*SPECIAL_TOKENS.values(), "café", "##ñ", "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_with_a_byte_order_mark_and_any_line_ending(tmp_path, encoding, newline):
    (folder := tmp_path / "my files").mkdir()
    for name, lines in {
        "my vocab.txt": TOKENS,
        "modèle 1.json": ['{"note": "é",', '"hidden_size": 24}'],
        "my recipe.toml": ['config_file = "modèle 1.json"', 'vocab_file = "my vocab.txt"'],
    }.items():
        (folder / name).write_bytes((newline.join(lines) + newline * 3).encode(encoding))
    options = parse_train_config(["--input_file=a", "--output_dir=b", f"--recipe={folder / name}"])
    assert read_config(options.init.config_file).hidden_size == 24
    assert training_vocabulary(options.data) == wordpiece(TOKENS, do_lower_case=True)


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 2), ("utf-16", 1), ("utf-16-be", 1)])
@pytest.mark.parametrize("read", [read_config, open_vocabulary])
def test_another_encoding_is_refused(tmp_path, read, encoding, line):
    text = '{\n"note": "é"}' if line == 2 else '{\n"note": "e"}'
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=f"a.txt, line {line}: .*save the file as UTF-8"):
        read(path)


@pytest.mark.parametrize(
    ("limit", "phrase"),
    [("MAX_LINE_CHARACTERS", "a line of over 50"), ("MAX_TYPED_CHARACTERS", "the right file")],
)
def test_past_a_limit_the_file_is_named(tmp_path, monkeypatch, limit, phrase):
    monkeypatch.setattr(files, limit, 50)
    (tmp_path / "big.json").write_text('{"hidden_size": 24' + " " * 50 + "}")
    with pytest.raises(InputError, match=f"big.json .*{phrase}"):
        read_config(tmp_path / "big.json")

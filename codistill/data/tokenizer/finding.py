"""Finding the tokenizer in a folder or a file, or under a name on the Hugging Face hub."""

from pathlib import Path

from codistill.data.tokenizer.pretrained import PretrainedTokenizer
from codistill.data.tokenizer.vocabulary import SETTINGS_FILE, Vocabulary, read_settings
from codistill.errors import InputError
from codistill.storage.files import read_json
from codistill.storage.hub import SLOW_TOKENIZER_FILES, locate


def has_vocabulary(folder: Path) -> bool:
    names = "tokenizer.json", "vocab.txt", *SLOW_TOKENIZER_FILES
    return any((folder / name).is_file() for name in names)


def find_vocabulary(folder: Path, lowercase: bool | None = None) -> Vocabulary | None:
    """The tokenizer that transformers would load from `folder`."""
    if (path := folder / "tokenizer.json").is_file():
        return PretrainedTokenizer.read(path, lowercase)
    if any((folder / name).is_file() for name in SLOW_TOKENIZER_FILES):
        return _converted(folder, lowercase)
    if not (path := folder / "vocab.txt").is_file():
        return None
    plain = Vocabulary.read(path, lowercase)
    if not (path := folder / "added_tokens.json").is_file():
        return plain
    tokenizer, added = plain.model_tokenizer(), read_json(path)
    tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    settings = read_settings(folder)
    return PretrainedTokenizer.of(tokenizer, settings, str(folder), plain.lowercase)


def open_vocabulary(source: str | Path, lowercase: bool | None = None) -> Vocabulary:
    """A name, a folder, a tokenizer.json, or a vocab.txt with any tokens added beside it."""
    path = source if isinstance(source, Path) else locate(source, weights=False)
    if path.is_dir():
        if found := find_vocabulary(path, lowercase):
            return found
        raise InputError(f"{source} holds no tokenizer: expected a tokenizer.json or a vocab.txt")
    if path.suffix.lower() == ".json" and path.is_file():
        return PretrainedTokenizer.read(path, lowercase)
    plain = Vocabulary.read(path, lowercase)
    whole = find_vocabulary(path.parent, lowercase) if path.name == "vocab.txt" else None
    return whole if whole and len(whole) > len(plain) and whole.extends(plain) else plain


def _converted(folder: Path, lowercase: bool | None) -> Vocabulary:
    """Only transformers knows how to put its older tokenizers' files together."""
    try:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(folder)
        tokenizer = loaded.backend_tokenizer
    except Exception as error:  # Its errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{folder} has no tokenizer.json, and transformers cannot make one ({cause}); it "
            f"needs the 'hf' extra, and a tokenizer_class in {SETTINGS_FILE}"
        ) from error
    return PretrainedTokenizer.of(tokenizer, loaded.special_tokens_map, str(folder), lowercase)

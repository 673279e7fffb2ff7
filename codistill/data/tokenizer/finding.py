"""Reading the tokenizer in a folder or a file, so that its ids equal `AutoTokenizer`'s."""

import codecs
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from codistill.data.tokenizer import classes
from codistill.data.tokenizer.classes import BERT, BERT_SETTINGS, CLASS_OF_MODEL, KINDS, Settings
from codistill.data.tokenizer.vocabulary import (
    AS_DEFINED,
    SETTINGS_FILE,
    SPECIAL_TOKENS,
    Vocabulary,
)
from codistill.errors import InputError, abridged, warn_once
from codistill.storage.files import read_json, read_text
from codistill.storage.hub import SLOW_TOKENIZER_FILES, TOKENIZER_FILES, locate

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def has_vocabulary(folder: Path) -> bool:
    return _has(folder, "tokenizer.json", "vocab.txt", *SLOW_TOKENIZER_FILES)


def find_vocabulary(folder: Path, lowercase: bool | None = None) -> Vocabulary | None:
    """The tokenizer that transformers would load from `folder`."""
    if not has_vocabulary(folder):
        return None
    files = [folder / name for name in ("config.json", *TOKENIZER_FILES)]
    contents = hash(tuple(file.is_file() and file.read_bytes() for file in files))
    return _read_once(folder, lowercase, contents)


def open_vocabulary(source: str | Path, lowercase: bool | None = None) -> Vocabulary:
    """A name, a folder, a tokenizer.json, or a vocab.txt with any tokens added beside it."""
    path = source if isinstance(source, Path) else locate(source, weights=False)
    if path.is_dir():
        if found := find_vocabulary(path, lowercase):
            return found
        raise InputError(f"{source} holds no tokenizer: expected a tokenizer.json or a vocab.txt")
    if path.suffix.lower() == ".json" and path.is_file():
        return _read(path, {}, lowercase)
    if path.name == "vocab.txt" and path.is_file() and not _has(path.parent, "tokenizer.json"):
        return _read(path, {}, lowercase)
    beside = _read_settings(path.parent, lowercase)
    tokens, settings = _listed(path, {}), {k: beside[k] for k in BERT_SETTINGS if k in beside}
    if settings.get("do_lower_case") is None:
        settings["do_lower_case"] = _is_uncased(tokens, path)
    plain = classes.wordpiece(tokens, **settings)
    whole = find_vocabulary(path.parent, lowercase) if path.name == "vocab.txt" else None
    return whole if whole and len(whole) > len(plain) and whole.extends(plain) else plain


@lru_cache(4)  # A job asks several times, and a large tokenizer takes seconds.
def _read_once(folder: Path, lowercase: bool | None, contents: int) -> Vocabulary:
    name = "tokenizer.json" if _has(folder, "tokenizer.json") else "vocab.txt"
    return _read(folder / name, _optional(folder / "config.json"), lowercase)


def _read(path: Path, model: dict[str, Any], lowercase: bool | None) -> Vocabulary:
    """`model` is the config beside it, which decides the class if the settings do not."""
    folder, defined = path.parent, path.suffix.lower() == ".json"
    settings, family = _read_settings(folder, lowercase), str(model.get("model_type", ""))
    stated = settings.get("tokenizer_class") or model.get("tokenizer_class")
    name = str(stated or CLASS_OF_MODEL.get(family) or AS_DEFINED)
    kind = KINDS.get(name.removesuffix("Fast"))
    if defined and family == "modernbert" and kind:  # transformers trusts no class beside one.
        name, kind = name if kind is models.Model else AS_DEFINED, models.Model
    foreign = family and family not in CLASS_OF_MODEL and (defined or not stated)
    if not kind or foreign or (not defined and _has(folder, *SLOW_TOKENIZER_FILES)):
        tokenizer = _loaded_by_transformers(folder, str(stated or "tokenizer"), settings)
        return _finished(tokenizer, settings, name if stated else AS_DEFINED, path, lowercase)
    tokens = [] if defined else _listed(path, settings)
    if tokens and (not stated or kind is models.Model):
        name, kind = BERT, models.WordPiece
    ids = {token: at for at, token in enumerate(tokens)}
    tokenizer = _parsed(path) if defined else Tokenizer(models.WordPiece(ids))
    if not isinstance(tokenizer.model, kind):
        raise InputError(
            f"{path} is {type(tokenizer.model).__name__}, but transformers would read it as a "
            f"{name}, which is {kind.__name__}; set the right tokenizer_class in "
            f"{folder / SETTINGS_FILE}, which for a tokenizer.json is {AS_DEFINED}"
        )
    if kind is models.WordPiece and settings.get("do_lower_case") is None:
        lowers = getattr(tokenizer.normalizer, "lowercase", False)
        settings["do_lower_case"] = lowers or _is_uncased(tokenizer.get_vocab(), path)
        if not settings["do_lower_case"] and (stated or family):
            raise InputError(
                f"{path} is cased, but transformers would lower-case its text; say which is "
                f'right with {{"do_lower_case": false}} or true in {folder / SETTINGS_FILE}'
            )
    added = _added_tokens(tokenizer, settings, folder)
    if kind is not models.Model:
        tokenizer = classes.rebuilt(tokenizer, settings)
    tokenizer.add_tokens([added[number] for number in sorted(added)])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([t for t in _named_tokens(settings) if t.content not in known])
    return _finished(tokenizer, settings, name, path, lowercase, tokens)


def _finished(
    tokenizer: Tokenizer,
    settings: Settings,
    name: str,
    path: Path,
    lowercase: bool | None,
    tokens: Sequence[str] = (),
) -> Vocabulary:
    if lowercase is not None and hasattr(tokenizer.normalizer, "lowercase"):
        tokenizer.normalizer.lowercase = lowercase
    passing = ("_file", "_path", "_map", "_decoder")
    settings = {key: value for key, value in settings.items() if not key.endswith(passing)}
    found = Vocabulary.of(tokenizer, settings | {"tokenizer_class": name}, str(path), tokens)
    if lowercase not in (None, found.lowercase):
        flag = "--do_lower_case" if lowercase else "--no_do_lower_case"
        raise InputError(f"{path} decides its own casing; leave {flag} out")
    return found


def _has(folder: Path, *names: str) -> bool:
    return any((folder / name).is_file() for name in names)


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _read_settings(folder: Path, lowercase: bool | None) -> Settings:
    """Older folders name their special and added tokens in files of their own."""
    settings = _optional(path := folder / SETTINGS_FILE)
    for key in (*BERT_SETTINGS, "add_prefix_space"):
        if not isinstance(settings.get(key), bool | None):
            raise InputError(f"{path}: {key} must be true or false, not {settings[key]!r}")
    if "added_tokens_decoder" not in settings:
        settings |= _optional(folder / "special_tokens_map.json")
    return settings if lowercase is None else settings | {"do_lower_case": lowercase}


def _added_tokens(stored: Tokenizer, settings: Settings, folder: Path) -> dict[int, AddedToken]:
    """By id. A list in the settings overrules the other files."""
    try:
        if "added_tokens_decoder" in settings:
            return {int(n): _token(each) for n, each in settings["added_tokens_decoder"].items()}
        special = {token.content: token for token in _named_tokens(settings)}
        older = _optional(folder / "added_tokens.json").items()
        added = {int(n): special.get(text) or AddedToken(text) for text, n in older}
        return added | stored.get_added_tokens_decoder()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} does not list its added tokens rightly: {error}") from error


def _named_tokens(settings: Settings) -> list[AddedToken]:
    """The special tokens, in the order in which transformers adds those that are new."""
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    roles += [key for key in settings if key.endswith("_token") and key not in roles]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [*map(settings.get, roles), *(extra.values() if isinstance(extra, dict) else extra)]
    entries = [each if isinstance(each, dict) else {"content": each} for each in named]
    return [_token(e | {"special": True}) for e in entries if isinstance(e.get("content"), str)]


def _token(entry: dict[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


def _parsed(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InputError(f"{path} is not a tokenizer.json: {error}") from error


def _listed(path: Path, settings: Settings) -> list[str]:
    """The tokens of a vocab.txt."""
    tokens = [line.strip(" \t") for line in read_text(path).split("\n")]
    while tokens and not tokens[-1]:
        tokens.pop()
    needed = [usual for role, usual in SPECIAL_TOKENS.items() if not settings.get(role)]
    if missing := [token for token in needed if token not in tokens]:
        raise InputError(
            f"{path} lacks {', '.join(missing)}; expected a WordPiece vocab.txt, a token a line"
        )
    if "" in tokens:
        raise InputError(
            f"{path}: line {tokens.index('') + 1} is blank, which would shift every later "
            "token's id; remove it, or put a token there"
        )
    if 2 * sum(len(token.split()) > 1 for token in tokens) > len(tokens):
        raise InputError(f"{path} has counts or scores; expected a WordPiece token alone on a line")
    return tokens


def _is_uncased(tokens: Iterable[str], path: Path) -> bool:
    """A cased vocabulary has capital letters by themselves, or many words with capitals."""
    words = [token for token in tokens if token[:1] + token[-1:] not in ("[]", "<>")]
    capitals = sorted(word for word in words if word != word.lower())
    if any(len(word) == 1 for word in capitals) or len(capitals) > 0.01 * len(words):
        return False
    if capitals:
        warn_once(
            f"{path} is taken as uncased, so no text gives its {abridged(capitals)}; if it is "
            f'cased, write {{"do_lower_case": false}} in a {SETTINGS_FILE} beside it'
        )
    return True


def _loaded_by_transformers(folder: Path, name: str, settings: Settings) -> Tokenizer:
    files = abridged(file for file in SLOW_TOKENIZER_FILES if _has(folder, file))
    fault = f"cannot read the {name} in {folder}" + f", which has {files}" * bool(files)
    if "auto_map" in settings:
        raise InputError(f"{fault}: it needs code that comes with the model, which is never run")
    try:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        definition = loaded.backend_tokenizer.to_str() if loaded.is_fast else None
    except Exception as error:  # Its errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        absent = getattr(error, "name", None) == "transformers"
        remedy = "install the 'hf' extra" if absent else cause
        raise InputError(f"{fault}, through transformers: {remedy}") from error
    # A class that does not find its own files holds only its special tokens.
    if definition is None or len(loaded) == len(loaded.added_tokens_decoder):
        raise InputError(f"{fault}: only one that a tokenizer.json can describe is supported")
    settings.update(loaded.special_tokens_map)
    return Tokenizer.from_str(definition)

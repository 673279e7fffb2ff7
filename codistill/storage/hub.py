"""Finding a model or a tokenizer that a user names: in a folder, at a URL, or on the hub."""

import re
from functools import cache
from pathlib import Path

from codistill.errors import InputError
from codistill.storage.copies import download, fetch
from codistill.storage.outputs import check_whole
from codistill.storage.urls import URL, location

SLOW_TOKENIZER_FILES = (
    "bpe.codes",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
)
"""What older tokenizers have in place of a tokenizer.json."""
TOKENIZER_FILES = (
    *SLOW_TOKENIZER_FILES,
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_ABOUT = ("config.json", *TOKENIZER_FILES)
SENTENCE_FILES = ("modules.json", "sentence_*_config.json", "config_sentence_transformers.json")
"""What sentence-transformers adds to a model's folder, besides a subfolder for each module."""
_MODULES = (*SENTENCE_FILES, "[0-9]*_*/*")
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_MARKERS = ("snapshot.json", "snapshots/step-*/snapshot.json", "metrics.*.jsonl")
"""Enough of a run to choose a snapshot, whose files are fetched then."""


def locate(source: str, weights: bool = True) -> Path:
    """The path `source` if it exists, or else the place to which that URL or name is downloaded."""
    if isinstance(path := location(source), URL):
        return _copy(path, weights)
    if path.exists():
        check_whole(path)
        return path
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) or Path(path.parts[0]).exists():
        raise InputError(f"{source} does not exist")
    return _download(source, weights)


def _copy(url: URL, weights: bool) -> Path:
    wanted = [*_ABOUT, *_MODULES, *_MARKERS, _WEIGHTS[0]] if weights else _ABOUT
    path = download(url, wanted)
    if not path.is_dir():
        fetch(path.parent, [path.name])
    elif not any(any(path.glob(pattern)) for pattern in wanted):
        raise InputError(
            f"{url} holds no whole snapshot, Hugging Face model or tokenizer; for an older "
            "trainer's checkpoint, give the URL of its file"
        )
    elif weights and (path / "config.json").exists() and not any(path.glob(_WEIGHTS[0])):
        download(url, _WEIGHTS)
    return path


@cache  # A job asks several times, and should get one revision.
def _download(source: str, weights: bool) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise InputError(
            f"{source} is not a folder; to fetch it from Hugging Face, install the 'hf' extra"
        ) from None
    try:
        for pattern in _WEIGHTS if weights else _ABOUT[:1]:
            wanted = [*_ABOUT, *_MODULES * weights, pattern]
            folder = Path(snapshot_download(source, allow_patterns=wanted))
            if any(folder.glob(pattern)):
                break
    except Exception as error:  # The hub's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{source} is neither a folder nor a model that Hugging Face serves ({cause})"
        ) from error
    return folder

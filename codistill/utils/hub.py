"""Finding a model or a tokenizer that a user names: in a folder, or on the Hugging Face hub."""

import re
from functools import cache
from pathlib import Path

from codistill.utils.errors import InputError

SLOW_TOKENIZER_FILES = ("merges.txt", "sentencepiece.bpe.model", "spm.model")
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


def locate(source: str, weights: bool = True) -> Path:
    """The path `source` if it exists, or else the folder into which that name is downloaded."""
    if (path := Path(source).expanduser()).exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) or Path(path.parts[0]).exists():
        raise InputError(f"{source} does not exist")
    return _download(source, weights)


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

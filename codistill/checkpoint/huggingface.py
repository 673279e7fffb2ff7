"""Model weights at rest: matching them to a config, and Hugging Face's folder layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from codistill.checkpoint.names import from_transformers
from codistill.checkpoint.pickles import load_pickle
from codistill.errors import InputError, abridged
from codistill.models.build import build_meta_model
from codistill.models.config import BertConfig, read_config
from codistill.storage.files import read_json
from codistill.storage.local import atomic, safetensors_path, write_json

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def match_weights(
    weights: Mapping[str, Tensor], config: BertConfig, origin: str
) -> tuple[dict[str, Tensor], list[str], list[str]]:
    """The weights that `config`'s model takes, the names it lacks, and the names left over.

    Only heads may be lacking: a gap in the encoder, or a wrong shape, is an error.
    """
    model = build_meta_model(config)
    expected = model.state_dict()
    weights = dict(weights)
    words, decoder = weights.get("words.weight"), weights.get("mlm.decoder.weight")
    if words is None and decoder is not None and config.tie_word_embeddings:
        weights["words.weight"] = weights.pop("mlm.decoder.weight")  # Either name may be kept.
    elif words is not None and decoder is None and not config.tie_word_embeddings:
        weights["mlm.decoder.weight"] = words
    elif words is not None and decoder is not None and config.tie_word_embeddings:
        del weights["mlm.decoder.weight"]
        if not torch.equal(words, decoder):
            raise InputError(
                f"{origin} has a decoder of its own, but this model ties it to the embeddings; "
                'pass --disable_weight_tying, or set "tie_word_embeddings": false'
            )
    for name in sorted(expected.keys() & weights.keys()):
        if weights[name].shape != expected[name].shape:
            raise InputError(
                f"{origin} does not fit the config: {name} is {list(weights[name].shape)}, not "
                f"{list(expected[name].shape)}; use the config that it was trained with"
            )
    missing = [name for name in expected if name not in weights]
    if gaps := [name for name in missing if not model.head_of(name)]:
        raise InputError(
            f"{origin} does not fit the config: it lacks {abridged(gaps)}; "
            "use the config that it was trained with"
        )
    unexpected = [name for name in weights if name not in expected]
    return {name: weights[name] for name in expected if name in weights}, missing, unexpected


def read_folder(folder: Path) -> tuple[BertConfig, dict[str, Tensor]]:
    """The config and the weights, under our names, in a folder that transformers wrote."""
    config = read_config(folder / "config.json")
    named = read_json(folder / "config.json").get("transformers_weights")
    for name in [str(named).removesuffix(".index.json")] if named else _WEIGHT_FILES:
        files, index = [name], folder / f"{name}.index.json"
        if index.exists() and not (folder / name).exists():  # As in transformers.
            if not isinstance(parts := read_json(index).get("weight_map"), dict) or not parts:
                raise InputError(f"{index} has no weight_map")
            files = sorted(set(map(str, parts.values())))
        if (folder / files[0]).exists():
            weights = {k: v for file in files for k, v in _read_tensors(folder / file).items()}
            try:
                return config, from_transformers(weights, config)
            except InputError as error:
                raise InputError(f"{folder} does not fit its config: {error}") from None
    raise InputError(f"{folder} holds no weights: expected {' or '.join(_WEIGHT_FILES)}")


def _read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = read_safetensors(path) if path.suffix == ".safetensors" else load_pickle(path)
    if not isinstance(tensors, Mapping):
        raise InputError(f"{path} holds no weights: expected a dictionary of tensors")
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    with safetensors_path(path) as name:
        return load_file(name)


def write_folder(folder: Path, tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
    """Write what transformers' `from_pretrained` reads. The names are already its own."""
    with atomic(folder / _WEIGHT_FILES[0]) as scratch:
        save_file(tensors, scratch, metadata={"format": "pt"})
    write_json(folder / "config.json", config)

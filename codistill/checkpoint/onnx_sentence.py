"""A sentence-transformers model's modules, as layers that torch can export."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.checkpoint.huggingface import read_safetensors
from codistill.checkpoint.pickles import load_pickle
from codistill.storage.files import read_json, read_text

_OLDER_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""Older configs have a switch for each mode. Several are concatenated in this order."""
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class UnsupportedModule(Exception):
    """Its message names a module that the graph cannot hold."""


class SentenceHead(nn.Module):
    """From the encoder's states to the embedding that `SentenceTransformer.encode` returns."""

    def __init__(self, folder: Path, pooling: dict[str, Any], *rest: dict[str, Any]) -> None:
        super().__init__()
        config = _config(folder / pooling["path"] / "config.json")
        settings = _config(folder / "config_sentence_transformers.json")
        older = [mode for key, mode in _OLDER_MODES.items() if config.get(f"pooling_mode_{key}")]
        modes = config.get("pooling_mode") or older or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        if _kind(pooling) != "Pooling" or set(self.modes) - set(_OLDER_MODES.values()):
            raise UnsupportedModule(pooling["path"])
        if not config.get("include_prompt", True) and any((settings.get("prompts") or {}).values()):
            raise UnsupportedModule(f"{pooling['path']}, which leaves out the prompt")
        self.layers = nn.Sequential(*(_layer(folder, module) for module in rest))
        self.width = settings.get("truncate_dim")

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).to(states.dtype)
        pooled = torch.cat([_pool(mode, states, mask) for mode in self.modes], -1)
        return self.layers(pooled)[:, : self.width]


def read_sentence_head(folder: Path) -> SentenceHead | None:
    """None means that the folder has no modules besides its transformer."""
    listing = folder / "modules.json"
    modules = json.loads(read_text(listing))[1:] if listing.exists() else []
    return SentenceHead(folder, *modules) if modules else None


def _pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).max(1).values
    count = mask.sum(1, keepdim=True).clamp(min=1)
    weights: dict[str, Callable[[], Tensor]] = {
        "cls": lambda: mask.cumsum(1) == 1,
        "lasttoken": lambda: mask.cumsum(1) == count,
        "mean": lambda: 1 / count,
        "mean_sqrt_len_tokens": lambda: count.rsqrt(),
        "weightedmean": lambda: mask.cumsum(1) / (count * (count + 1) / 2),
    }
    return (states * (mask * weights[mode]())).sum(1)


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings, dim=-1)


def _layer(folder: Path, module: dict[str, Any]) -> nn.Module:
    place, kind = folder / module["path"], _kind(module)
    config = _config(place / "config.json")
    features = {config.get(f"module_{end}_name") for end in ("input", "output")}
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    plain = features <= {None, "sentence_embedding"} and not config.get("use_residual")
    if not plain or kind not in ("Dense", "Normalize") or activation not in _ACTIVATIONS:
        raise UnsupportedModule(module["path"])
    if kind == "Normalize":
        return _Normalize()
    file = place / "model.safetensors"
    weights = read_safetensors(file) if file.exists() else load_pickle(place / "pytorch_model.bin")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): each for name, each in weights.items()})
    return nn.Sequential(linear, getattr(nn, activation)())


def _kind(module: dict[str, Any]) -> str:
    return str(module.get("type")).rpartition(".")[2]


def _config(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}

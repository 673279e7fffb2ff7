"""Translating weights between our names and transformers'."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from codistill.models.build import build_meta_model
from codistill.models.config import BertConfig

# Ours to theirs, for the model and for one layer. Where several of ours share one of theirs,
# they are stacked in the model's own order.
_CLASSIC = {
    "words": "bert.embeddings.word_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "embedding_norm": "bert.embeddings.LayerNorm",
    "layers": "bert.encoder.layer",
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
    "pooler": "bert.pooler.dense",
    "mlm": "cls.predictions",
    "mlm.dense": "cls.predictions.transform.dense",
    "mlm.norm": "cls.predictions.transform.LayerNorm",
    "mlm.decoder": "cls.predictions.decoder",
    "nsp": "cls.seq_relationship",
}
_MODERN = {
    "words": "model.embeddings.tok_embeddings",
    "embedding_norm": "model.embeddings.norm",
    "layers": "model.layers",
    "attention_norm": "attn_norm",
    "attention.query": "attn.Wqkv",
    "attention.key": "attn.Wqkv",
    "attention.value": "attn.Wqkv",
    "attention.out": "attn.Wo",
    "mlp_norm": "mlp_norm",
    "up": "mlp.Wi",
    "gate": "mlp.Wi",
    "down": "mlp.Wo",
    "final_norm": "model.final_norm",
    "mlm": "decoder",
    "mlm.dense": "head.dense",
    "mlm.norm": "head.norm",
    "mlm.decoder": "decoder",
}
_TABLES = {"bert": _CLASSIC, "modernbert": _MODERN}
_BIAS, _BIAS_TWIN = "cls.predictions.bias", "cls.predictions.decoder.bias"


def _sources(config: BertConfig) -> dict[str, list[str]]:
    """For each of transformers' tensors, the names of ours that make it up."""
    table = _TABLES[config.model_type]
    sources: dict[str, list[str]] = {}
    for name in build_meta_model(config).state_dict():
        module, leaf = name.rsplit(".", 1)
        if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
            theirs = f"{table['layers']}.{layer[1]}.{table[layer[2]]}.{leaf}"
        else:
            theirs = f"{table[module]}.{leaf}"
        sources.setdefault(theirs, []).append(name)
    return sources


def to_transformers(weights: Mapping[str, Tensor], config: BertConfig) -> dict[str, Tensor]:
    converted = {
        theirs: torch.cat([weights[name] for name in ours])
        for theirs, ours in _sources(config).items()
        if ours[0] in weights
    }
    if _BIAS in converted and not config.tie_word_embeddings:
        converted[_BIAS_TWIN] = converted[_BIAS].clone()  # Untied, transformers keeps two.
    return converted


def from_transformers(weights: Mapping[str, Tensor], config: BertConfig) -> dict[str, Tensor]:
    """Rename what `config`'s model has a place for. Anything else keeps its own name."""
    table, sources = _TABLES[config.model_type], _sources(config)
    encoder = table["layers"].split(".")[0]
    converted: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        if f"{encoder}.{name}" in sources:  # Saved from the bare encoder.
            name = f"{encoder}.{name}"
        if name in sources:
            converted.update(zip(sources[name], tensor.chunk(len(sources[name])), strict=True))
        elif name == f"{table['mlm.decoder']}.weight":
            converted["mlm.decoder.weight"] = tensor
        elif name != _BIAS_TWIN and not name.endswith(".position_ids"):
            converted[name] = tensor
    if _BIAS_TWIN in weights:  # The one that transformers computes with.
        converted["mlm.bias"] = weights[_BIAS_TWIN]
    return converted

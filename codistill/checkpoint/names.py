"""Translating weights between our names and transformers'."""

import dataclasses
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from codistill.errors import InputError
from codistill.models.build import build_meta_model
from codistill.models.fallback import from_checkpoint, to_checkpoint
from codistill.models.fallback_config import FallbackConfig
from codistill.models.families import (
    BertConfig,
    ClassicConfig,
    DistilBertConfig,
    ModernConfig,
    RobertaConfig,
)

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
_ROBERTA = {ours: theirs.replace("bert.", "roberta.") for ours, theirs in _CLASSIC.items()} | {
    "mlm": "lm_head",
    "mlm.dense": "lm_head.dense",
    "mlm.norm": "lm_head.layer_norm",
    "mlm.decoder": "lm_head.decoder",
}
_DISTILBERT = {
    "words": "distilbert.embeddings.word_embeddings",
    "positions": "distilbert.embeddings.position_embeddings",
    "embedding_norm": "distilbert.embeddings.LayerNorm",
    "layers": "distilbert.transformer.layer",
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.out": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
    "mlm": "vocab_projector",
    "mlm.dense": "vocab_transform",
    "mlm.norm": "vocab_layer_norm",
    "mlm.decoder": "vocab_projector",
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
_TABLES: dict[type, dict[str, str]] = {
    ClassicConfig: _CLASSIC,
    RobertaConfig: _ROBERTA,
    DistilBertConfig: _DISTILBERT,
    ModernConfig: _MODERN,
}
# What DDP, torch.compile, FSDP and activation checkpointing add to the names of what they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_ENCODER_PARTS = ("embeddings.", "encoder.", "transformer.", "pooler.")


def _table(config: BertConfig) -> dict[str, str]:
    """A family has the names of the nearest one from which it derives."""
    return next(_TABLES[kind] for kind in type(config).__mro__ if kind in _TABLES)


def encoder_prefix(config: BertConfig) -> str:
    """What transformers puts before the names of the encoder's weights in a model with a head."""
    if isinstance(config, FallbackConfig):
        return f"{config.network_class.base_model_prefix}."
    return _table(config)["layers"].partition(".")[0] + "."


def _sources(config: BertConfig) -> dict[str, list[str]]:
    """For each of transformers' tensors, the names of ours that make it up."""
    if type(config) is ClassicConfig:  # A pooler has one name, whether or not a run trains it.
        config = dataclasses.replace(config, next_sentence_head=True)
    table = _table(config)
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
    """The inverse of `from_transformers`."""
    if isinstance(config, FallbackConfig):
        return to_checkpoint(weights)
    others, converted = dict(weights), {}
    for theirs, ours in _sources(config).items():
        if ours[0] in weights:
            converted[theirs] = torch.cat([others.pop(name) for name in ours])
    converted |= {name: tensor.contiguous().clone() for name, tensor in others.items()}
    if "mlm.bias" in weights and not config.tie_word_embeddings:  # transformers may then keep two.
        converted[f"{_table(config)['mlm.decoder']}.bias"] = weights["mlm.bias"].clone()
    return converted


def from_transformers(saved: Mapping[str, Tensor], config: BertConfig) -> dict[str, Tensor]:
    """Rename what `config`'s model has a place for. Anything else keeps its own name."""
    weights = {_WRAPPERS.sub("", name): tensor for name, tensor in saved.items()}
    for name, tensor in weights.items():
        if name.endswith(".weight") and (tensor.itemsize < 2 or not tensor.is_floating_point()):
            raise InputError(f"{name} is quantized to {tensor.dtype}; use the original weights")
    encoder = encoder_prefix(config)
    if not any(name.startswith(encoder) for name in weights):  # Saved from the bare encoder.
        for name in [name for name in weights if name.startswith(_ENCODER_PARTS)]:
            weights[encoder + name] = weights.pop(name)
    if isinstance(config, FallbackConfig):
        return from_checkpoint(weights, config)
    table, sources = _table(config), _sources(config)
    decoder_bias = f"{table['mlm.decoder']}.bias"
    converted: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        if encoder + name in sources:
            name = encoder + name
        if name in sources:
            converted.update(zip(sources[name], tensor.chunk(len(sources[name])), strict=True))
        elif name == f"{table['mlm.decoder']}.weight":
            converted["mlm.decoder.weight"] = tensor
        elif name != decoder_bias:
            converted[name] = tensor
    if decoder_bias in weights:  # Of two, the one that transformers computes with.
        converted["mlm.bias"] = weights[decoder_bias]
    return converted

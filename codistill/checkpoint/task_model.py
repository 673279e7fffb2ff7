"""A saved model with its task's head as a part of it, and that model as it is published.

transformers keeps such a head beside the encoder's weights, and sentence-transformers keeps it in
folders of its own.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from codistill.checkpoint.source import SourceFiles
from codistill.errors import InputError
from codistill.models.build import build_meta_model
from codistill.models.fallback import PREFIX
from codistill.models.families import BertConfig, ClassicConfig, Dense, TaskShape
from codistill.models.task import POOLINGS, layout_of

Weights = dict[str, Tensor]
_MODULES, _PACKAGE = "modules.json", "sentence_transformers.models."
_OLDER_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_USUAL_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": f"{_PACKAGE}Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": f"{_PACKAGE}Pooling"},
]


def embedder_shape(source: SourceFiles, width: int, origin: str) -> TaskShape:
    """With no modules, an encoder's states are averaged, as sentence-transformers has it."""
    shape = TaskShape("embedding", width, ("mean",))
    for module in _modules(source)[1:]:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        own = source.json(f"{folder}/config.json")
        activation = own.get("activation_function", "Tanh").rpartition(".")[2]
        plain = activation in _ACTIVATIONS and not own.get("use_residual")
        plain &= own.get("module_input_name", "sentence_embedding") == "sentence_embedding"
        if kind == "Pooling" and set(modes := _pooling_modes(own)) <= set(POOLINGS):
            shape = shape._replace(outputs=width * len(modes), pooling=modes)
        elif kind == "Dense" and plain and "out_features" in own and not shape.normalize:
            dense = Dense(folder, own["out_features"], own.get("bias", True), activation)
            shape = shape._replace(outputs=dense.outputs, dense=(*shape.dense, dense))
        elif kind == "Normalize":
            shape = shape._replace(normalize=True)
        else:
            raise InputError(
                f"{origin} has the module {folder}, which is not supported; an embedder may have "
                "a Pooling, plain Dense modules, and then a Normalize"
            )
    return shape


def _modules(source: SourceFiles) -> list[dict[str, Any]]:
    return source.json(_MODULES) or _USUAL_MODULES


def _pooling_modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [v for k, v in _OLDER_POOLINGS.items() if config.get(k)]
    return (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])


def with_head(config: BertConfig, weights: Mapping[str, Tensor], source: SourceFiles) -> Weights:
    """A published model's weights, named for the model of a `config` that has a task."""
    assert config.task is not None
    weights = dict(weights)
    for dense in config.task.dense:
        weights |= {
            f"{dense.folder}/{k}": v for k, v in source.module_weights(dense.folder).items()
        }
    ours = {theirs: name for name, theirs in _published_names(config).items()}
    return {ours.get(name, name): weight for name, weight in weights.items()}


def published(
    config: BertConfig, weights: Mapping[str, Tensor], source: SourceFiles
) -> tuple[BertConfig, Weights, SourceFiles]:
    """The inverse of `with_head`. A model with no task is returned as it is."""
    if config.task is None:
        return config, dict(weights), source
    names = _published_names(config)
    weights = {names.get(name, name): weight for name, weight in weights.items()}
    if config.task.kind == "embedding":
        files = source.files | _module_files(config, weights, source)
        source = dataclasses.replace(source, files=files)
    return _without_task(config), weights, source


def _without_task(config: BertConfig) -> BertConfig:
    if type(config) is ClassicConfig:
        return dataclasses.replace(config, task=None, next_sentence_head=True)
    return dataclasses.replace(config, task=None)


def _published_names(config: BertConfig) -> dict[str, str]:
    assert config.task is not None
    own = build_meta_model(config).state_dict()
    if config.task.kind == "embedding":
        layers = {f"maps.{n}": f"{each.folder}/linear" for n, each in enumerate(config.task.dense)}
    elif config.unpadded:
        layers = dict(layout_of(config).names)
    else:
        shared = build_meta_model(_without_task(config)).state_dict()
        return {name: name.removeprefix(PREFIX) for name in own if name not in shared}
    names = {
        f"task.{ours}.{leaf}": f"{theirs}.{leaf}"
        for ours, theirs in layers.items()
        for leaf in ("weight", "bias")
    }
    return {ours: theirs for ours, theirs in names.items() if ours in own}


def _module_files(config: BertConfig, weights: Weights, source: SourceFiles) -> dict[str, bytes]:
    """It takes the modules' weights out of `weights`. A narrower student may have one more."""
    assert config.task is not None
    modules, files, texts = list(_modules(source)), {}, dict[str, Any]()
    place = next(n for n, module in enumerate(modules) if module["type"].endswith("Pooling"))
    name = f"{modules[place]['path']}/config.json"
    pooling = source.json(name) or {"pooling_mode_mean_tokens": True}
    key = "embedding_dimension" if "embedding_dimension" in pooling else "word_embedding_dimension"
    texts[name] = pooling | {key: config.hidden_size}
    for dense in config.task.dense:
        if dense.folder not in (module["path"] for module in modules):
            modules.insert(place + 1, {"path": dense.folder, "type": f"{_PACKAGE}Dense"})
        names = [name for name in weights if name.startswith(f"{dense.folder}/")]
        own = {name.rpartition("/")[2]: weights.pop(name).contiguous() for name in names}
        files[f"{dense.folder}/model.safetensors"] = safetensors.torch.save(own)
        activation = getattr(nn, dense.activation)
        texts[f"{dense.folder}/config.json"] = {
            "in_features": own["linear.weight"].shape[1],
            "out_features": dense.outputs,
            "bias": dense.bias,
            "activation_function": f"{activation.__module__}.{activation.__name__}",
        }
    texts[_MODULES] = [each | {"idx": n, "name": str(n)} for n, each in enumerate(modules)]
    return files | {name: json.dumps(text, indent=2).encode() for name, text in texts.items()}

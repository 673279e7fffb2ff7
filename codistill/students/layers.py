"""A teacher with only some of its layers."""

import dataclasses
import json
import re
from collections.abc import Sequence

import torch

from codistill.checkpoint.loading import SavedModel
from codistill.errors import InputError
from codistill.models.build import build_meta_model
from codistill.models.config import parse_config
from codistill.models.fallback_config import FallbackConfig
from codistill.models.families import BertConfig, ModernConfig

_LAYER = re.compile(r"((?:^|\.)layers?\.)(\d+)(?=\.)")


def starting_layers(teacher: BertConfig, count: int) -> list[int]:
    """Those that a student of `count` layers starts from."""
    if count > (depth := teacher.num_hidden_layers):
        raise InputError(f"--num_layers {count} is more than the teacher's {depth}")
    kind = teacher.task and teacher.task.kind
    if kind in ("classes", "tags"):  # A tagger does better from these, and a classifier no worse.
        return list(range(count))
    wanted = [round(n * (depth - 1) / max(1, count - 1)) for n in range(count)]
    if isinstance(teacher, ModernConfig):  # A layer should keep its window and its rotations.
        period = teacher.global_attn_every_n_layers
        wanted = [layer - (layer - n) % period for n, layer in enumerate(wanted)]
    elif kind == "odds":  # A cross-encoder does better from the last layer of each group.
        wanted = [(n + 1) * depth // count - 1 for n in range(count)]
    return wanted


def with_layers(teacher: SavedModel, layers: Sequence[int]) -> SavedModel:
    """In this order."""
    shallow, weights = with_depth(teacher.config, len(layers)), teacher.left_over(teacher.config)
    for name, blank in build_meta_model(shallow).state_dict().items():
        source = _LAYER.sub(lambda found: f"{found[1]}{layers[int(found[2])]}", name, count=1)
        if source in teacher.weights:
            weights[name] = teacher.weights[source]
        elif source != name:  # The modern encoder's layer 0 has no norm before its attention.
            weights[name] = torch.full(blank.shape, float(name.endswith("weight")))
    origin = f"layers {','.join(map(str, layers))} of {teacher.origin}"
    return dataclasses.replace(teacher, origin=origin, config=shallow, weights=weights)


def with_depth(config: BertConfig, depth: int) -> BertConfig:
    if not isinstance(config, FallbackConfig):
        return dataclasses.replace(config, num_hidden_layers=depth)
    numbers = {
        int(found[2])
        for name in build_meta_model(config).state_dict()
        if (found := _LAYER.search(name))
    }
    if len(numbers) != config.num_hidden_layers:
        raise InputError(f"{config.architecture} has no layers of its own for a student to keep")
    key = config.network_class.config_class.attribute_map.get(*["num_hidden_layers"] * 2)
    shallow = parse_config(json.loads(config.text) | {key: depth}, config.architecture)
    return dataclasses.replace(shallow, task=config.task)

"""From a config to a model."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from codistill.models.base import Bert
from codistill.models.classic import ClassicBert
from codistill.models.fallback import FallbackBert
from codistill.models.fallback_config import FallbackConfig
from codistill.models.families import BertConfig, ClassicConfig, ModernConfig
from codistill.models.modern import ModernBert


def build_meta_model(config: BertConfig) -> Bert:
    """A model with names and shapes but no memory."""
    with torch.device("meta"):
        if isinstance(config, FallbackConfig):
            return FallbackBert(config)
        assert isinstance(config, ClassicConfig | ModernConfig)
        model = ModernBert(config) if isinstance(config, ModernConfig) else ClassicBert(config)
        if config.task:
            model.take_task()
        return model


@cache
def parameter_count(config: BertConfig) -> int:
    return sum(weight.numel() for weight in build_meta_model(config).parameters())


def build_blank_model(config: BertConfig) -> Bert:
    """A model whose weights are yet to be filled. If it is one of ours, it has no memory yet."""
    if isinstance(config, FallbackConfig):  # Only its constructor sets its buffers and ties.
        return FallbackBert(config)
    return build_meta_model(config)


def allocate(model: Bert, device: torch.device | str) -> Bert:
    """Move a model to `device`. If it had no memory, its weights are yet to be filled."""
    return model.to_empty(device=device) if next(model.parameters()).is_meta else model.to(device)


def build_empty_model(config: BertConfig) -> Bert:
    """A model on the CPU, whose weights are yet to be filled."""
    return allocate(build_blank_model(config), "cpu")


def fresh_weights(model: Bert) -> Iterator[tuple[str, Tensor]]:
    """Each is drawn whole from the CPU's generator, so the model's layout makes no difference."""
    for name, parameter in model.named_parameters() if model.config.unpadded else ():
        weight = torch.empty(parameter.shape, dtype=parameter.dtype)
        if weight.ndim > 1:
            model.initial_(name, weight)
        else:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
        yield name, weight


def build_model(config: BertConfig) -> Bert:
    """A model on the CPU, with fresh weights drawn from torch's generator."""
    model = build_empty_model(config)
    for name, weight in fresh_weights(model):
        model.get_parameter(name).data = weight
    return model

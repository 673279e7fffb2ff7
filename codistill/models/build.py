"""From a config to a model."""

from functools import cache

import torch
from torch import nn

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
        if isinstance(config, ModernConfig):
            return ModernBert(config)
        assert isinstance(config, ClassicConfig)
        return ClassicBert(config)


@cache
def parameter_count(config: BertConfig) -> int:
    return sum(weight.numel() for weight in build_meta_model(config).parameters())


def build_empty_model(config: BertConfig) -> Bert:
    """A model on the CPU, whose weights are yet to be filled."""
    if isinstance(config, FallbackConfig):  # Only its constructor sets its buffers and ties.
        return FallbackBert(config)
    return build_meta_model(config).to_empty(device="cpu")


def build_model(config: BertConfig) -> Bert:
    """A model on the CPU, with fresh weights drawn from torch's generator."""
    model = build_empty_model(config)
    for name, parameter in model.named_parameters() if config.unpadded else ():
        if parameter.ndim > 1:
            model.initial_(name, parameter)
        else:
            nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
    return model

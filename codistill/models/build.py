"""From a config to a model."""

import torch
from torch import nn

from codistill.models.base import Bert
from codistill.models.classic import ClassicBert
from codistill.models.config import BertConfig, ClassicConfig, ModernConfig
from codistill.models.modern import ModernBert


def build_meta_model(config: BertConfig) -> Bert:
    """A model with names and shapes but no memory."""
    with torch.device("meta"):
        if isinstance(config, ModernConfig):
            return ModernBert(config)
        assert isinstance(config, ClassicConfig)
        return ClassicBert(config)


def parameter_count(config: BertConfig) -> int:
    return sum(weight.numel() for weight in build_meta_model(config).parameters())


def build_model(config: BertConfig) -> Bert:
    """A model on the CPU, with fresh weights drawn from torch's generator."""
    model = build_meta_model(config).to_empty(device="cpu")
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            model.initial_(name, parameter)
        else:
            nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
    return model

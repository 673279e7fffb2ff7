"""From a config to a model."""

import torch
from torch import nn

from codistill.bert.base import Bert
from codistill.bert.classic import ClassicBert
from codistill.bert.config import BertConfig, ClassicConfig, ModernConfig
from codistill.bert.modern import ModernBert


def skeleton(config: BertConfig) -> Bert:
    """A model with names and shapes but no memory."""
    with torch.device("meta"):
        if isinstance(config, ModernConfig):
            return ModernBert(config)
        assert isinstance(config, ClassicConfig)
        return ClassicBert(config)


def parameter_count(config: BertConfig) -> int:
    return sum(weight.numel() for weight in skeleton(config).parameters())


def build_model(config: BertConfig) -> Bert:
    """A model on the CPU, with fresh weights drawn from torch's generator."""
    model = skeleton(config).to_empty(device="cpu")
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            model.initial_(name, parameter)
        else:
            nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
    return model

"""Each family's head for a task, built and named as transformers has it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from codistill.models.families import DistilBertConfig, ModernConfig, RobertaConfig
from codistill.ops.reference import ACTIVATIONS


@dataclass(frozen=True)
class Head:
    """Pooling, an optional dense layer with its activation and norm, dropout, and a classifier."""

    names: Mapping[str, str]
    """transformers' name for each of the layers that it has: dense, norm and classifier."""
    dropout: float
    input_dropout: float = 0.0
    activation: Callable[[Tensor], Tensor] = torch.tanh
    pretrained: Mapping[str, str] = field(default_factory=dict)
    """The pretraining heads' layers from which these start, if the saved model has them."""
    dense_bias: bool = True
    mean_pooling: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What transformers' config needs, to build the same head."""


def head_for(config: Any, tagging: bool, pooling: str) -> Head:
    """Only the modern encoder has a choice of `pooling`."""
    if isinstance(config, ModernConfig):
        return Head(
            {"dense": "head.dense", "norm": "head.norm", "classifier": "classifier"},
            0.0,
            activation=ACTIVATIONS[config.classifier_activation],
            pretrained={"dense": "mlm.dense", "norm": "mlm.norm"},
            dense_bias=config.classifier_bias,
            mean_pooling=pooling == "mean" and not tagging,
            settings={"classifier_pooling": pooling},
        )
    rate = config.hidden_dropout_prob
    if tagging:
        return Head({"classifier": "classifier"}, rate)
    if isinstance(config, RobertaConfig):
        names = {"dense": "classifier.dense", "classifier": "classifier.out_proj"}
        return Head(names, rate, input_dropout=rate)
    if isinstance(config, DistilBertConfig):
        names = {"dense": "pre_classifier", "classifier": "classifier"}
        return Head(names, 0.2, activation=torch.relu)
    names = {"dense": "bert.pooler.dense", "classifier": "classifier"}
    return Head(names, rate, pretrained={"dense": "pooler"})

"""The head of a classifier, a tagger, a cross-encoder or an embedder."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.models.batch import Batch
from codistill.models.families import DistilBertConfig, ModernConfig, RobertaConfig
from codistill.ops import ops_for
from codistill.ops.reference import ACTIVATIONS

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class Layout(NamedTuple):
    """A family's classifier in transformers, after pooling."""

    names: Mapping[str, str]
    """A saved model's name for each layer that it has: dense, norm and classifier."""
    dropout: float
    input_dropout: float = 0.0
    activation: Callable[[Tensor], Tensor] = torch.tanh


def layout_of(config: Any) -> Layout:
    if isinstance(config, ModernConfig):
        names = {"dense": "mlm.dense", "norm": "mlm.norm", "classifier": "classifier"}
        return Layout(names, 0.0, activation=ACTIVATIONS[config.classifier_activation])
    rate = config.hidden_dropout_prob
    if config.task.kind == "tags":
        return Layout({"classifier": "classifier"}, rate)
    if isinstance(config, RobertaConfig):
        return Layout(
            {"dense": "classifier.dense", "classifier": "classifier.out_proj"}, rate, rate
        )
    if isinstance(config, DistilBertConfig):
        names = {"dense": "pre_classifier", "classifier": "classifier"}
        return Layout(names, 0.2 * bool(rate), activation=torch.relu)
    return Layout({"dense": "pooler", "classifier": "classifier"}, rate)


class TaskHead(nn.Module):
    """From the last states to a row for each sequence, or with tags for each token."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.shape, width = config.task, config.hidden_size
        self.maps = nn.ModuleList()
        if self.shape.kind == "embedding":
            width *= len(self.shape.pooling)
            for dense in self.shape.dense:
                self.maps.append(nn.Linear(width, width := dense.outputs, dense.bias))
            return
        self.layout, self.dense, self.norm = layout_of(config), None, None
        if "dense" in self.layout.names:
            self.dense = nn.Linear(width, width, getattr(config, "classifier_bias", True))
        if "norm" in self.layout.names:
            self.norm = nn.LayerNorm(width, config.norm_eps, bias=config.norm_bias)
        self.classifier = nn.Linear(width, self.shape.outputs)

    def forward(self, x: Tensor, batch: Batch, all_tokens: bool) -> Tensor:
        """`x` has a row for each token, or else for each of `batch.outputs`."""
        with torch.autocast(x.device.type, enabled=False):  # Rounded scores would tie.
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            if not all_tokens:
                x = x[: batch.sequences]
            elif self.shape.kind != "tags":
                x = torch.cat([_pooled(x, batch, mode) for mode in self.shape.pooling], 1)
            return self.embedding(x) if self.shape.kind == "embedding" else self._logits(x)

    def embedding(self, x: Tensor) -> Tensor:
        """From pooled states."""
        for linear, dense in zip(self.maps, self.shape.dense, strict=True):
            x = getattr(nn, dense.activation)()(linear(x))
        return F.normalize(x) if self.shape.normalize else x

    def _logits(self, x: Tensor) -> Tensor:
        x = ops_for(x).dropout(x, self.layout.input_dropout * self.training)
        if self.dense:
            x = self.layout.activation(self.dense(x))
        if self.norm:
            x = self.norm(x)
        return self.classifier(ops_for(x).dropout(x, self.layout.dropout * self.training))


def _pooled(x: Tensor, batch: Batch, mode: str) -> Tensor:
    """Sums are products with a mask, because a GPU's scattered sums do not repeat exactly."""
    starts, ends = (batch.cu_seqlens[n : n + batch.sequences].long() for n in (0, 1))
    if mode in ("cls", "lasttoken"):
        return x.index_select(0, (starts if mode == "cls" else ends - 1).clamp(max=len(x) - 1))
    if mode == "max":
        owners = ((batch.positions == 0).cumsum(0) - 1).clamp(max=batch.sequences)
        largest = x.new_zeros(batch.sequences + 1, x.shape[1])
        index = owners[:, None].expand_as(x)
        return largest.scatter_reduce(0, index, x, "amax", include_self=False)[:-1]
    tokens = torch.arange(len(x), device=x.device)
    weights = ((starts[:, None] <= tokens) & (tokens < ends[:, None])).to(x.dtype)
    if mode == "weightedmean":
        weights = weights * (batch.positions + 1)
    totals = weights.sum(1, keepdim=True).clamp(min=1)
    return weights @ x / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)

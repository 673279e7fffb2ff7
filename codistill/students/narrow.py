"""A model with fewer channels, heads and feed-forward columns.

Those that are most active on a little text are kept, as in Minitron (Muralidharan et al., 2024).
Each matrix then makes up for the inputs that it has lost, as far as the others predict them.
"""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.checkpoint.loading import SavedModel
from codistill.errors import InputError
from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.models.families import BertConfig, Dense

_RIDGE = 0.02
"""As a share of the inputs' mean variance. It keeps a small sample from misleading the fit."""


def with_width(config: BertConfig, width: int) -> BertConfig:
    """Heads keep their size. An embedder gains a map to its former width, unless it has one."""
    if width == config.hidden_size:
        return config
    if not config.unpadded:
        raise InputError(
            f"--hidden_size does not work with {config.architecture}, which runs through "
            "transformers; leave the flag out"
        )
    if width % config.head_size or width > config.hidden_size:
        raise InputError(
            f"--hidden_size {width} must be a multiple of the teacher's heads, which are "
            f"{config.head_size} wide, and at most {config.hidden_size}"
        )
    task = config.task
    if task and task.kind == "embedding" and not task.dense:
        task = task._replace(dense=(Dense("2_Dense", task.outputs),))
    return dataclasses.replace(
        config,
        hidden_size=width,
        num_attention_heads=width // config.head_size,
        intermediate_size=max(1, config.intermediate_size * width // config.hidden_size),
        task=task,
    )


class _Moments:
    """Of the rows that a module is given."""

    def __init__(self, rows: Tensor) -> None:
        self.mean = rows.mean(0)
        self.centred = (rows - self.mean) / len(rows) ** 0.5
        self.spread = self.centred.norm(dim=0)

    def refit(self, weight: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The weight on the `kept` inputs that best stands for `weight`, and the bias's gain."""
        inputs, plain = self.centred[:, kept], weight[:, kept]
        lost = self.centred @ weight.T - inputs @ plain.T
        gram = inputs.T @ inputs
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        fitted = plain + torch.linalg.solve(gram, inputs.T @ lost).T
        return fitted, weight @ self.mean - fitted @ self.mean[kept]


@torch.no_grad()
def narrowed(saved: SavedModel, config: BertConfig, batches: Iterable[Batch]) -> SavedModel:
    """`config` is from `with_width`. Weights that the model has no place for are dropped."""
    wide = dataclasses.replace(saved.config, task=config.task)
    weights = {name: each.float() for name, each in saved.fitted(saved.config).items()}
    if config.task and config.task != saved.config.task:
        size = config.task.outputs
        weights |= {"task.maps.0.weight": torch.eye(size), "task.maps.0.bias": torch.zeros(size)}
    model = dataclasses.replace(saved, config=wide, weights=weights).model(needs_head=False)
    seen = _watch(model, batches)
    streams = (each for name, each in seen.items() if name.endswith("input"))
    activity = sum(torch.hypot(each.mean, each.spread) for each in streams)
    channels = _largest(activity, config.hidden_size)

    def inner(reader: str, count: int, group: int = 1) -> Tensor:
        """The groups of inputs that move this module's outputs the most."""
        effects = seen[reader].spread * weights[f"{reader}.weight"].norm(dim=0)
        groups = _largest(effects.view(-1, group).norm(dim=1), count)
        return (groups[:, None] * group + torch.arange(group)).flatten()

    def cut(name: str, reads: str, inputs: Tensor, outputs: Tensor | slice = slice(None)) -> None:
        if f"{name}.weight" in weights and reads in seen:
            weight, shift = seen[reads].refit(weights[f"{name}.weight"][outputs], inputs)
            weights[f"{name}.weight"] = weight
            if f"{name}.bias" in weights:
                weights[f"{name}.bias"] = weights[f"{name}.bias"][outputs] + shift

    for layer in (f"layers.{n}" for n in range(config.num_hidden_layers)):
        heads = inner(f"{layer}.attention.out", config.num_attention_heads, config.head_size)
        for name in ("query", "key", "value"):
            cut(f"{layer}.attention.{name}", f"{layer}.attention.input", channels, heads)
        cut(f"{layer}.attention.out", f"{layer}.attention.out", heads, channels)
        columns = inner(f"{layer}.down", config.intermediate_size)
        for name in ("up", "gate"):
            cut(f"{layer}.{name}", f"{layer}.mlp_input", channels, columns)
        cut(f"{layer}.down", f"{layer}.down", columns, channels)
    for name, reads in {"mlm.dense": "mlm", "pooler": "pooler", "task.dense": "task.dense"}.items():
        cut(name, reads, channels, channels)
    cut("nsp", "nsp", channels)
    cut("task.classifier", "task.classifier", channels)
    poolings = torch.arange(len(config.task.pooling) if config.task else 1)
    cut("task.maps.0", "task.maps.0", (poolings[:, None] * wide.hidden_size + channels).flatten())

    for name, module in model.named_modules():
        if isinstance(module, nn.LayerNorm):  # It will standardise the kept channels anew.
            mean, spread = seen[name].mean[channels], seen[name].spread[channels]
            if module.bias is not None:
                weights[f"{name}.bias"] = (module.bias + module.weight * mean.mean())[channels]
            scale = (spread.square().mean() + mean.var(correction=0)).sqrt()
            weights[f"{name}.weight"] = module.weight[channels] * scale
        elif isinstance(module, nn.Embedding) or name == "mlm.decoder":
            weights[f"{name}.weight"] = weights[f"{name}.weight"][:, channels]
    return dataclasses.replace(saved, config=config, weights=weights)


def _watch(model: Bert, batches: Iterable[Batch]) -> dict[str, _Moments]:
    """By module, what it reads. A norm's rows are taken after they are standardised."""
    rows: dict[str, list[Tensor]] = {}

    def keep(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        x = inputs[0]
        if isinstance(module, nn.LayerNorm):
            x = F.layer_norm(x, x.shape[1:])
        rows.setdefault(name, []).append(x)

    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.LayerNorm | nn.Identity) or name == "mlm":
            module.register_forward_pre_hook(partial(keep, name))
    for batch in batches:
        model(batch, states=True)
    return {name: _Moments(torch.cat(rows.pop(name))) for name in list(rows)}


def _largest(values: Any, count: int) -> Tensor:
    return values.topk(count).indices.sort().values

"""Starting weights with which each attention head already looks at a token's neighbours.

From random weights, an encoder predicts only how common each word is until its attention happens
on positions, and that can take most of a short run. So each query and key starts with a product
that is largest at one distance. Nothing is fixed: these are ordinary weights, which training goes
on to change.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from codistill.models.families import BertConfig, ClassicConfig, ModernConfig
from codistill.models.modern import rope_theta

_EMBEDDING_NORM = 0.15
"""Of an embedding's own part, and also of the part that all have in common."""
_HEAD_GAIN = 4.0
"""Small embeddings adapt sooner in fine-tuning. This keeps their logits from being small too."""
_PEAK_SCORE = 8.0
_FASTEST_TURN = 1.5
_SLOWEST_TURN = 0.05
"""In radians a token. Slower pairs cannot tell neighbours apart, and are left for content."""


Weights = Iterable[tuple[str, Tensor]]


def attending_locally(weights: Weights, config: BertConfig) -> Weights:
    """Adjust fresh weights as they come. Those of a model that transformers builds stay."""
    if isinstance(config, ModernConfig):
        return _by_rotation(weights, config)
    return _by_positions(weights, config) if isinstance(config, ClassicConfig) else weights


def _distances(config: BertConfig, name: str) -> Tensor:
    """How far ahead each head's query or key stands: 1, -1, 2, -2 and so on for queries."""
    heads = torch.arange(config.num_attention_heads)
    return (heads // 2 + 1) * (1 - 2 * (heads % 2)) * name.endswith("query.weight")


def _by_rotation(weights: Weights, config: ModernConfig) -> Iterator[tuple[str, Tensor]]:
    """All embeddings get one direction in common, which queries and keys map to constants."""
    width = config.hidden_size
    common = (1 - 2 * (torch.arange(width) % 2)) / width**0.5  # Its mean is 0, so norms keep it.
    for name, weight in weights:
        if name == "words.weight":
            weight *= _EMBEDDING_NORM / weight.norm(dim=1).mean()
            weight += _EMBEDDING_NORM * common
        elif name == "mlm.norm.weight":
            weight *= _HEAD_GAIN
        elif name.endswith(("query.weight", "key.weight")):
            vectors = _constant_vectors(config, int(name.split(".")[1]), _distances(config, name))
            # Half of a normalised embedding's square is along the common direction.
            weight += torch.outer(vectors, common) / (width / 2) ** 0.5
        yield name, weight


def _by_positions(weights: Weights, config: ClassicConfig) -> Iterator[tuple[str, Tensor]]:
    """The first channels hold each position's sines and cosines, which queries turn further."""
    width, size = config.hidden_size, config.head_size
    pairs = min(size, width // 4) // 2
    if not pairs:
        yield from weights
        return
    turns = _FASTEST_TURN * (_SLOWEST_TURN / _FASTEST_TURN) ** torch.linspace(0, 1, pairs)
    for name, weight in weights:
        if name == "words.weight":
            weight[:, : 2 * pairs] = 0
            weight *= _EMBEDDING_NORM / weight.norm(dim=1).mean()
        elif name == "positions.weight":
            angles = torch.outer(torch.arange(len(weight)), turns)
            weight.zero_()[:, : 2 * pairs] = torch.cat((angles.cos(), angles.sin()), 1)
            weight *= _EMBEDDING_NORM / pairs**0.5
        elif name == "segments.weight":
            weight.zero_()
        elif name == "mlm.norm.weight":
            weight *= _HEAD_GAIN
        elif name.endswith(("query.weight", "key.weight")):
            # Half of a normalised embedding's square is in those channels.
            gain = (_PEAK_SCORE * size**0.5 / (width / 2)) ** 0.5
            for head, distance in zip(weight.split(size), _distances(config, name), strict=True):
                cos, sin = (distance * turns).cos().diag(), (distance * turns).sin().diag()
                turn = torch.cat((torch.cat((cos, -sin), 1), torch.cat((sin, cos), 1)))
                head[: 2 * pairs, : 2 * pairs] += gain * turn
        yield name, weight


def _constant_vectors(config: ModernConfig, layer: int, distances: Tensor) -> Tensor:
    """For each head, a vector that is turned as if it stood that many tokens further on."""
    size = config.head_size
    turns = rope_theta(config, layer) ** (-torch.arange(0, size, 2) / size)
    used = turns > _SLOWEST_TURN
    lengths = used * (_PEAK_SCORE * size**0.5 / used.sum()).sqrt()
    angles = torch.outer(distances, turns)
    return torch.cat((lengths * angles.cos(), lengths * angles.sin()), 1).flatten()

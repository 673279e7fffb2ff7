"""Starting weights with which each attention head already looks at a token's neighbours.

From random weights, an encoder predicts only how common each word is until its attention happens
on positions, and that can take most of a short run. So all embeddings get one direction in common.
Queries and keys map it to constant vectors, whose product the rotary angles make largest at one
distance. Nothing is fixed: these are ordinary weights, which training goes on to change.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from codistill.models.families import ModernConfig
from codistill.models.modern import rope_theta

_EMBEDDING_NORM = 0.15
"""Of an embedding's own part, and also of the part that all have in common."""
_HEAD_GAIN = 4.0
"""Small embeddings adapt sooner in fine-tuning. This keeps their logits from being small too."""
_PEAK_SCORE = 8.0
_SLOWEST_TURN = 0.05
"""In radians a token. Slower pairs cannot tell neighbours apart, and are left for content."""


def attending_locally(
    weights: Iterable[tuple[str, Tensor]], config: ModernConfig
) -> Iterator[tuple[str, Tensor]]:
    """Adjust a modern encoder's fresh weights, as they come."""
    width = config.hidden_size
    common = (1 - 2 * (torch.arange(width) % 2)) / width**0.5  # Its mean is 0, so norms keep it.
    for name, weight in weights:
        if name == "words.weight":
            weight *= _EMBEDDING_NORM / weight.norm(dim=1).mean()
            weight += _EMBEDDING_NORM * common
        elif name == "mlm.norm.weight":
            weight *= _HEAD_GAIN
        elif name.endswith(("query.weight", "key.weight")):
            heads = torch.arange(config.num_attention_heads)
            distances = (heads // 2 + 1) * (1 - 2 * (heads % 2))  # 1, -1, 2, -2 and so on.
            layer, is_query = int(name.split(".")[1]), name.endswith("query.weight")
            vectors = _constant_vectors(config, layer, distances * is_query)
            # Half of a normalised embedding's square is along the common direction.
            weight += torch.outer(vectors, common) / (width / 2) ** 0.5
        yield name, weight


def _constant_vectors(config: ModernConfig, layer: int, distances: Tensor) -> Tensor:
    """For each head, a vector that is turned as if it stood that many tokens further on."""
    size = config.head_size
    turns = rope_theta(config, layer) ** (-torch.arange(0, size, 2) / size)
    used = turns > _SLOWEST_TURN
    lengths = used * (_PEAK_SCORE * size**0.5 / used.sum()).sqrt()
    angles = torch.outer(distances, turns)
    return torch.cat((lengths * angles.cos(), lengths * angles.sin()), 1).flatten()

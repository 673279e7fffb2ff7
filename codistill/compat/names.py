"""From older trainers' names for weights to ours, by way of transformers'."""

import re
from collections.abc import Mapping

from torch import Tensor

from codistill.checkpoint.names import from_transformers
from codistill.models.config import MOST_PADDING, BertConfig

_PARTS = {"q": "query", "k": "key", "v": "value"}
_LEAVES = {"W": "weight", "B": "bias"}
_RENAMES = [
    (r"^(module\.|bert_model_segment\.|heads_only_segment\.|_orig_mod\.)+", ""),
    (r"\.dense_act\.", ".dense."),
    (r"multi_head_attention\.([qkv])_(weight|bias)$", lambda m: f"self.{_PARTS[m[1]]}.{m[2]}"),
    (r"attention\.(multi_head_attention\.out_proj|proj)_", "attention.output.dense."),
    (r"attention\.layer_norm\.|layernorm_mlp\.layer_norm_", "attention.output.LayerNorm."),
    (r"self\.([WB])([qkv])$", lambda m: f"self.{_PARTS[m[2]]}.{_LEAVES[m[1]]}"),
    (r"intermediate\.dense\.(weight|bias)1$", r"intermediate.dense.\1"),
    (r"intermediate\.dense\.(weight|bias)2$", r"output.dense.\1"),
    (r"layernorm_mlp\.fc1_", "intermediate.dense."),
    (r"layernorm_mlp\.fc2_", "output.dense."),
]
_VOCABULARY_ROWS = ("words.weight", "mlm.decoder.weight", "mlm.bias")


def from_legacy(weights: Mapping[str, Tensor], config: BertConfig) -> dict[str, Tensor]:
    """Rename what `config`'s model has a place for, and cut off the vocabulary's padding."""
    renamed: dict[str, Tensor] = {}
    stacked: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        if fused := re.fullmatch(r"(.*self\.)([WB])qkv", name):
            parts = zip(_PARTS.values(), tensor.chunk(3), strict=True)
            stacked |= {f"{fused[1]}{part}.{_LEAVES[fused[2]]}": rows for part, rows in parts}
        else:
            renamed[name] = tensor
    ours = from_transformers(stacked | renamed, config)  # A stack only repeats its parts.
    for name in ours.keys() & set(_VOCABULARY_ROWS):
        if 0 < len(ours[name]) - config.vocab_size <= MOST_PADDING:
            ours[name] = ours[name][: config.vocab_size]
    return {
        name: tensor.detach().float() for name, tensor in ours.items() if tensor.is_floating_point()
    }


def vocabulary_rows(weights: Mapping[str, Tensor]) -> int | None:
    tables = (t for name, t in weights.items() if name.endswith("word_embeddings.weight"))
    return next(map(len, tables), None)

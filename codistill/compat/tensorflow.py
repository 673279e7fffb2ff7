"""Google's and MLPerf's TensorFlow checkpoints."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor

from codistill.errors import InputError

_NOT_WEIGHTS = re.compile(r"(^|/)(adam_[mv]|LAMB(_1)?|global_step|beta[12]_power)$")
_RENAMES = [
    (r"layer_(\d+)", r"layer/\1"),
    (r"_embeddings$", "_embeddings/weight"),
    (r"(kernel|output_weights)$", "weight"),
    (r"output_bias$", "bias"),
    (r"/", "."),
]


def find_prefix(path: Path) -> Path | None:
    """A checkpoint is named by what its files' names share, by one of them, or by their folder."""
    if path.is_dir():
        indexes = list(path.glob("*.index"))
        return indexes[0].with_suffix("") if len(indexes) == 1 else None
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    return Path(prefix) if Path(f"{prefix}.index").is_file() else None


def read_tensorflow(prefix: Path) -> dict[str, Tensor]:
    """The weights, under transformers' names."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow as tf
    except ImportError:
        raise InputError(
            f"{prefix} is a TensorFlow checkpoint; to read it, install codistill's 'tf' extra"
        ) from None
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        names = [
            name for name in reader.get_variable_to_shape_map() if not _NOT_WEIGHTS.search(name)
        ]
        weights = {name: torch.tensor(reader.get_tensor(name)) for name in sorted(names)}
    except (tf.errors.OpError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {prefix} as BERT's weights: {error}") from error
    renamed = {}
    for name, tensor in weights.items():
        tensor = tensor.T.contiguous() if name.endswith("kernel") else tensor
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed

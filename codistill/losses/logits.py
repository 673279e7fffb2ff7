"""Logits that are computed a few rows at a time, so that `[rows, classes]` is never whole."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# Elements in one chunk of logits: enough rows for an efficient matrix multiplication.
CPU_CHUNK = 1 << 22
ACCELERATOR_CHUNK = 1 << 26
# Half-precision kernels are fastest when the class count is a multiple of this.
ALIGNMENT = 64


class Projection:
    """Stands for `hidden @ weight.T + bias`, at the autocast precision where it was made."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self.hidden = hidden  # [rows, width]
        self.weight = weight  # [classes, width]
        self.bias = bias
        self.shape = torch.Size((len(hidden), len(weight)))
        self.device = hidden.device
        self._whole: Tensor | None = None

        kind = self.device.type
        lowered = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self.dtype = torch.get_autocast_dtype(kind) if lowered else weight.dtype
        # Only the lowered copy is padded, so parameters and exports keep their true shape.
        padding = -len(weight) % ALIGNMENT if lowered else 0
        self.cast_hidden = hidden.detach().to(self.dtype)
        self.cast_weight = _cast(weight, self.dtype, padding)
        self._cast_bias = None if bias is None else _cast(bias, self.dtype, padding)

    def padded(self, rows: slice) -> Tensor:
        """These rows, detached, followed by any padding columns, which are zero."""
        if self._whole is not None:
            return self._whole[rows].clone()
        return F.linear(self.cast_hidden[rows], self.cast_weight, self._cast_bias)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.padded(rows)[:, : self.shape[1]]

    def whole(self) -> Tensor:
        """Every row, detached. They are kept, so that the loss does not compute them again."""
        if self._whole is None:
            self._whole = self.padded(slice(None))
        return self._whole[:, : self.shape[1]]


Logits = Tensor | Projection


def _cast(tensor: Tensor, dtype: torch.dtype, padding: int) -> Tensor:
    if not padding:
        return tensor.detach().to(dtype)
    padded = tensor.new_empty((len(tensor) + padding, *tensor.shape[1:]), dtype=dtype)
    padded[:-padding].copy_(tensor.detach())
    padded[-padding:].zero_()
    return padded


def dense(logits: Logits) -> Tensor:
    """The values of either kind of logits, detached."""
    return logits.whole() if isinstance(logits, Projection) else logits.detach()


def row_chunks(logits: Logits) -> Iterator[slice]:
    """Cut the rows into equal chunks of bounded size. No rows give one empty chunk."""
    rows, classes = logits.shape
    budget = CPU_CHUNK if logits.device.type == "cpu" else ACCELERATOR_CHUNK
    count = max(1, min(rows, -(-rows * classes // budget)))
    for index in range(count):
        yield slice(rows * index // count, rows * (index + 1) // count)

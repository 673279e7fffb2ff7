"""The model's input: sequences laid end to end."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from codistill.ops.sequences import Sequences
from codistill.ops.transfer import send


class Shape(NamedTuple):
    """The rows of each kind. The first two are those of the heads, in their order."""

    predictions: int
    sequences: int
    tokens: int


PREDICTIONS, SEQUENCES, TOKENS = range(len(Shape._fields))  # A loss is a mean over one of them.


@dataclass(frozen=True, kw_only=True)
class Batch(Sequences):
    """Every shape and index is worked out on the host, so the model never waits for a device."""

    input_ids: Tensor  # [tokens]
    segment_ids: Tensor  # [tokens]
    outputs: Tensor  # [sequences + predictions], the tokens that heads read: [CLS]s, then masked
    masked_lm_ids: Tensor  # [predictions]
    next_sentence_labels: Tensor  # [sequences]
    counts: Tensor  # [3], the `Shape` without any spare rows
    checksum: Tensor  # It stays on the host.

    @classmethod
    def pack(
        cls,
        input_ids: np.ndarray,
        segment_ids: np.ndarray,
        lengths: np.ndarray,
        labels: np.ndarray,
        next_sentence_labels: np.ndarray,
    ) -> Self:
        """Strip the padding from `[sequences, length]` arrays, and sort them longest first.

        `labels` holds the original token at each masked position, and -1 elsewhere.
        """
        order = packing_order(lengths)
        lengths = lengths[order]
        real = np.arange(input_ids.shape[1]) < lengths[:, None]
        tokens, labels = input_ids[order][real], labels[order][real]
        cu_seqlens = np.concatenate(([0], lengths.cumsum()))
        masked = np.flatnonzero(labels >= 0)
        arrays = {
            "input_ids": tokens,
            "segment_ids": segment_ids[order][real],
            "positions": np.arange(len(tokens)) - np.repeat(cu_seqlens[:-1], lengths),
            "cu_seqlens": cu_seqlens,
            "outputs": np.concatenate((cu_seqlens[:-1], masked)),
            "masked_lm_ids": labels[masked],
            "next_sentence_labels": next_sentence_labels[order],
            "counts": np.array(Shape(len(masked), len(lengths), len(tokens))),
            "checksum": np.array(zlib.crc32(labels.tobytes(), zlib.crc32(tokens.tobytes()))),
        }
        return cls._from_arrays(arrays, int(lengths[0]))

    @property
    def sequences(self) -> int:
        return len(self.next_sentence_labels)

    @property
    def shape(self) -> Shape:
        return Shape(len(self.masked_lm_ids), self.sequences, len(self.input_ids))

    @property
    def labels(self) -> dict[str, Tensor]:
        """The right answers, under the names of the model's heads. In spare rows they are -1."""
        return {"mlm": self.masked_lm_ids, "nsp": self.next_sentence_labels}

    def at_all_tokens(self) -> Self:
        """The same batch, with every token among its `outputs`."""
        every = torch.arange(len(self.input_ids), device=self.input_ids.device)
        return dataclasses.replace(self, outputs=every)

    def padded(self, shape: Shape, max_length: int) -> Self:
        """With spare rows, which weigh nothing. Each spare token is a sequence of its own.

        A `shape` with no sequences leaves out the rows of the next-sentence head.
        """

        def filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
            return np.concatenate((values, np.full(size, filler, values.dtype)))[:size]

        arrays, own = self._arrays(), self.shape
        first, masked = np.split(arrays["outputs"], [own.sequences])
        # Spare rows read different tokens, so that no one token gets all their zero gradients.
        spare = np.arange(max(shape)) % shape.tokens
        parts = (first, shape.sequences), (masked, shape.predictions)
        arrays["outputs"] = np.concatenate([np.append(rows, spare)[:size] for rows, size in parts])
        starts = np.append(arrays["cu_seqlens"], np.arange(own.tokens, shape.tokens) + 1)
        arrays["cu_seqlens"] = filled(starts, shape.tokens + 1, shape.tokens)
        for name in ("input_ids", "segment_ids", "positions"):
            arrays[name] = filled(arrays[name], shape.tokens)
        arrays["masked_lm_ids"] = filled(arrays["masked_lm_ids"], shape.predictions, -1)
        arrays["next_sentence_labels"] = filled(arrays["next_sentence_labels"], shape.sequences, -1)
        return self._from_arrays(arrays, max_length)

    def to(self, device: torch.device) -> Self:
        """All the tensors travel in one copy."""
        if device == self.input_ids.device:
            return self
        arrays = {name: array for name, array in self._arrays().items() if name != "checksum"}
        joined = send(torch.from_numpy(np.concatenate([*arrays.values()], dtype=np.int32)), device)
        moved: Any = dict(
            zip(arrays, joined.long().split([*map(len, arrays.values())]), strict=True)
        )
        return dataclasses.replace(self, **moved | {"cu_seqlens": moved["cu_seqlens"].int()})

    def __reduce__(self) -> tuple[Any, ...]:
        """From a loader's worker, tensors would each go through a file of shared memory."""
        arrays = {
            k: v.astype(np.min_scalar_type(-1 - v.max(initial=0)))
            for k, v in self._arrays().items()
        }
        return self._from_arrays, (arrays, self.max_length)

    def _arrays(self) -> dict[str, np.ndarray]:
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return {name: value.numpy() for name, value in values.items() if isinstance(value, Tensor)}

    @classmethod
    def _from_arrays(cls, arrays: dict[str, np.ndarray], max_length: int) -> Self:
        tensors = {
            name: torch.from_numpy(array.astype(np.int32 if name == "cu_seqlens" else np.int64))
            for name, array in arrays.items()
        }
        return cls(**tensors, max_length=max_length)


def packing_order(lengths: np.ndarray) -> np.ndarray:
    return np.argsort(-lengths, kind="stable")

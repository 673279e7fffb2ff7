"""The model's input: sequences laid end to end, without padding."""

import dataclasses
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from codistill.ops.transfer import send


@dataclass(frozen=True)
class Batch:
    """Every shape and index is worked out on the host, so the model never waits for a device."""

    input_ids: Tensor  # [tokens]
    segment_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], each token's place in its sequence
    cu_seqlens: Tensor  # [sequences + 1] int32, where each sequence starts
    outputs: Tensor  # [sequences + predictions], the tokens that heads read: [CLS]s, then masked
    masked_lm_ids: Tensor  # [predictions]
    next_sentence_labels: Tensor  # [sequences]
    runs: tuple[tuple[int, int], ...]
    """`(count, length)` for each stretch of equally long sequences, longest first."""
    checksum: int
    biases: dict[tuple, Tensor] = field(default_factory=dict, init=False, compare=False)
    """Padded attention's masks, which the layers share."""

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
        rows, positions = np.nonzero(np.arange(input_ids.shape[1]) < lengths[:, None])
        real = order[rows], positions
        tokens, labels = input_ids[real], labels[real]
        cu_seqlens = np.concatenate(([0], lengths.cumsum()))
        masked = np.flatnonzero(labels >= 0)
        sizes, counts = np.unique(lengths, return_counts=True)

        def indices(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array, np.int64))

        return cls(
            input_ids=indices(tokens),
            segment_ids=indices(segment_ids[real]),
            positions=indices(positions),
            cu_seqlens=indices(cu_seqlens).int(),
            outputs=indices(np.concatenate((cu_seqlens[:-1], masked))),
            masked_lm_ids=indices(labels[masked]),
            next_sentence_labels=indices(next_sentence_labels[order]),
            runs=tuple(zip(counts[::-1].tolist(), sizes[::-1].tolist(), strict=True)),
            checksum=zlib.crc32(labels.tobytes(), zlib.crc32(tokens.tobytes())),
        )

    @property
    def sequences(self) -> int:
        return len(self.next_sentence_labels)

    @property
    def max_length(self) -> int:
        return self.runs[0][1]

    @property
    def labels(self) -> dict[str, Tensor]:
        """The right answers, under the names of the model's heads."""
        return {"mlm": self.masked_lm_ids, "nsp": self.next_sentence_labels}

    def at_all_tokens(self) -> Self:
        """The same batch, with every token among its `outputs`."""
        every = torch.arange(len(self.input_ids), device=self.input_ids.device)
        return dataclasses.replace(self, outputs=every)

    @cached_property
    def slots(self) -> Tensor:
        """Each token's place in a flattened `[sequences, max_length]`."""
        return ((self.positions == 0).cumsum(0) - 1) * self.max_length + self.positions

    def to(self, device: torch.device) -> Self:
        """All the tensors travel in one copy."""
        if device == self.input_ids.device:
            return self
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        joined = send(torch.cat(list(tensors.values())), device)
        parts = joined.split([len(tensor) for tensor in tensors.values()])
        moved: dict = {n: part.to(tensors[n].dtype) for n, part in zip(tensors, parts, strict=True)}
        return dataclasses.replace(self, **moved)


def packing_order(lengths: np.ndarray) -> np.ndarray:
    return np.argsort(-lengths, kind="stable")

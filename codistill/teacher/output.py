"""What a teacher predicts for a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from codistill.data.rows import spans
from codistill.losses import LazyLogits

TeacherOutput = dict[str, Tensor]
"""For each masked token, "mlm": the decoder's input; or "tokens" and "masses": the top k; or,
from a model that transformers runs, "logits". For each sequence, "nsp": that head's logits, if
there is one. A teacher with no head gives only "states", for every token, and one with a task
gives "task". Rows are in the `Batch`'s order."""


def as_teacher_output(outputs: Mapping[str, Any]) -> TeacherOutput:
    """From the outputs of a model that is being trained."""
    found = {name: each for name, each in outputs.items() if name != "states"}
    if isinstance(logits := found.pop("mlm", None), LazyLogits):
        found["mlm"] = logits.hidden
    elif logits is not None:
        found["logits"] = logits
    return {name: each.detach().clone() for name, each in found.items()}


class StoredOutput(NamedTuple):
    """A `TeacherOutput` on the host, in the order of some `Rows`."""

    counts: np.ndarray
    """Each row's masked tokens."""
    arrays: dict[str, np.ndarray]

    def take(self, index: np.ndarray) -> Self:
        counts, tokens = self.counts[index], spans(self.counts, index)
        taken = {name: a[index if name == "nsp" else tokens] for name, a in self.arrays.items()}
        return type(self)(counts, taken)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        arrays = {name: np.concatenate([p.arrays[name] for p in parts]) for name in parts[0].arrays}
        return cls(np.concatenate([part.counts for part in parts]), arrays)

    def tensors(self) -> TeacherOutput:
        return {name: torch.from_numpy(array) for name, array in self.arrays.items()}

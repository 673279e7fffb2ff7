"""The losses of a model with a task: against the models that teach it, and against labels."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.models.batch import PREDICTIONS, SEQUENCES, TOKENS, Batch
from codistill.models.families import TaskShape

_SMOOTH_BELOW = 0.5
"""An error in a score costs its square below this, and its size above."""


class TaskLoss:
    """`labels` has each row's class or score, or NaN. A batch holds its rows' numbers and tags."""

    def __init__(
        self, shape: TaskShape, labels: np.ndarray | None, temperature: float, device: torch.device
    ) -> None:
        self.kind, self.temperature, self.labels = shape.kind, temperature, None
        if labels is not None:  # A spare row has the number -1.
            self.labels = torch.tensor(np.append(labels, np.nan), dtype=torch.float32).to(device)

    def sums(
        self, own: Tensor, batch: Batch, taught: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, int, Tensor]]:
        """Each loss's name, the kind of row over which it is a mean, and its sum over those."""
        rows = TOKENS if self.kind == "tags" else SEQUENCES
        real = torch.arange(len(own), device=own.device) < batch.counts[rows]
        for name, theirs in taught.items():
            yield name, rows, (self._distances(own, theirs) * real).sum()
        if self.labels is not None and self.kind == "tags":
            marked, tags = (
                own.index_select(0, batch.outputs[batch.sequences :]),
                batch.labels["mlm"],
            )
            errors = F.cross_entropy(marked, tags, ignore_index=-1, reduction="none")
            yield "task_loss", PREDICTIONS, errors.sum()
        elif self.labels is not None:
            numbers = batch.next_sentence_labels
            labels = self.labels[numbers]
            errors = self._errors(own, labels.nan_to_num(), numbers)
            yield "task_loss", SEQUENCES, (errors * ~labels.isnan()).sum()

    def _distances(self, own: Tensor, theirs: Tensor) -> Tensor:
        if self.kind == "embedding":
            return (own - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-6)
        if self.kind in ("scores", "odds"):
            return F.smooth_l1_loss(own, theirs, reduction="none", beta=_SMOOTH_BELOW).mean(1)
        own, theirs = ((each / self.temperature).log_softmax(1) for each in (own, theirs))
        return (theirs.exp() * (theirs - own)).sum(1) * self.temperature**2

    def _errors(self, own: Tensor, labels: Tensor, numbers: Tensor) -> Tensor:
        if self.kind == "classes":
            return F.cross_entropy(own, labels.long(), reduction="none")
        if self.kind == "odds":
            return F.binary_cross_entropy_with_logits(own[:, 0], labels, reduction="none")
        if self.kind == "scores":
            return (own[:, 0] - labels).square()
        # An embedder's label is the likeness of a row to the one before it.
        own = F.normalize(own)
        before = (numbers[:, None] - 1 == numbers).to(own.dtype) @ own
        return ((own * before).sum(1) - labels).square()

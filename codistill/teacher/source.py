"""The student's side of a teacher: its logits, rebuilt, and the loss on hidden states."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.distill.source import TargetSource
from codistill.losses import LazyLogits, Sparse
from codistill.models.base import VocabEmbedding
from codistill.models.batch import Batch
from codistill.optim.precision import DTYPES, autocast
from codistill.teacher.output import TeacherOutput

Decoder = tuple[Tensor, Tensor | None]
Outputs = Callable[[Sequence[Batch], Sequence[TeacherOutput]], Iterable[TeacherOutput]]
"""From a step's micro-batches, and any outputs that were loaded with them, to the teacher's."""


class Teacher(TargetSource):
    """`decoder` is already placed by `vocab_embedding`. A cache of top tokens has none."""

    def __init__(
        self,
        outputs: Outputs,
        decoder: Decoder | None,
        vocab_embedding: VocabEmbedding,
        precision: str,
        projection: nn.Parameter | None,
    ) -> None:
        self.outputs, self.decoder, self.precision = outputs, decoder, precision
        self.vocab_embedding = vocab_embedding
        self.weights = {} if projection is None else {"projection": projection}
        """The learnt map from the student's last hidden states to the teacher's, if any."""
        self._pending: Iterator[TeacherOutput] = iter(())

    def begin_step(self, batches: Sequence[Batch], cached: Sequence[TeacherOutput]) -> None:
        self._pending = iter(self.outputs(batches, cached))

    @torch.no_grad()
    def targets(self, outputs: Any, inputs: Batch) -> dict[str, list[Any]]:
        """Call this once for each of the step's micro-batches, in order."""
        self._latest = output = next(self._pending)
        targets: dict[str, Any] = {"nsp": [output["nsp"]]} if "nsp" in output else {}
        if self.decoder is None:
            tokens, masses = (
                outputs["mlm"].shard.all_rows(output[k]) for k in ("tokens", "masses")
            )
            return targets | {"mlm": [Sparse.of_top(tokens.long(), masses)]}
        with autocast(inputs.input_ids.device, self.precision):
            hidden = output["mlm"].to(DTYPES[self.precision])
            return targets | {"mlm": [self.vocab_embedding.project(hidden, *self.decoder)]}

    def hidden_loss(self, logits: LazyLogits) -> Tensor:
        """For the latest micro-batch: the mean squared error in each of our rows, summed."""
        mapped = F.linear(logits.shard.own_rows(logits.hidden), self.weights["projection"])
        error = mapped.float() - self._latest["mlm"].float()
        return error.square().sum() / error.shape[1]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weight.data for name, weight in self.weights.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.data.copy_(state[name])

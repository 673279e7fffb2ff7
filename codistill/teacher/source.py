"""The student's side of a teacher: its logits, rebuilt, and the loss on hidden states."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.codistillation.source import TargetSource
from codistill.losses import LazyLogits, Sparse
from codistill.models.base import Bert, VocabEmbedding
from codistill.models.batch import Batch
from codistill.optim.precision import DTYPES, autocast
from codistill.teacher.output import TeacherOutput

Decoder = tuple[Tensor, Tensor | None]
Outputs = Callable[[Sequence[Batch], Sequence[TeacherOutput]], Iterable[TeacherOutput]]
"""From a step's micro-batches, and any outputs that were loaded with them, to the teacher's."""


_NEVER = -1e4
"""The logit of a row that the teacher lacks. It gives no probability, and fits in fp16."""


def resized(values: Tensor, classes: int, dim: int, filler: float = _NEVER) -> Tensor:
    """Give `values` the student's vocab_size along `dim`. No token has the rows that differ."""
    if (lacking := classes - values.shape[dim]) <= 0:
        return values.narrow(dim, 0, classes)
    shape = *values.shape[:dim], lacking, *values.shape[dim + 1 :]
    return torch.cat((values, values.new_full(shape, filler)), dim)


def resized_decoder(classes: int, weight: Tensor, bias: Tensor | None = None) -> Decoder:
    if bias is None and classes > len(weight):
        bias = weight.new_zeros(len(weight))
    return resized(weight, classes, 0, 0.0), None if bias is None else resized(bias, classes, 0)


class Teacher(TargetSource):
    """`decoder` is already placed by `vocab_embedding`. Only outputs with "mlm" need one."""

    def __init__(
        self,
        outputs: Outputs,
        decoder: Decoder | None,
        vocab_embedding: VocabEmbedding,
        precision: str,
        projection: nn.Parameter | None,
        has_head: bool = True,
    ) -> None:
        self.outputs, self.decoder, self.precision = outputs, decoder, precision
        self.vocab_embedding, self.has_head = vocab_embedding, has_head
        self.weights = {} if projection is None else {"projection": projection}
        """The learnt map from the student's last hidden states to the teacher's, if any."""
        self.gives_states = projection is not None and not has_head
        """Whether it teaches with the encoder's last states, at all tokens."""
        self.latest: TeacherOutput = {}
        """Its output for the micro-batch at hand."""

    @torch.no_grad()
    def targets(self, outputs: Any, inputs: Batch) -> dict[str, list[Any]]:
        output = self.latest
        targets: dict[str, Any] = {"nsp": [output["nsp"]]} if "nsp" in output else {}
        if not (self.has_head and output):
            return {}
        if "logits" in output:
            return {"mlm": [resized(output["logits"], outputs["mlm"].shape[1], 1)]}
        if self.decoder is None:
            tokens, masses = (
                outputs["mlm"].shard.all_rows(output[k]) for k in ("tokens", "masses")
            )
            return targets | {"mlm": [Sparse.of_top(tokens.long(), masses)]}
        with autocast(inputs.input_ids.device, self.precision):
            hidden = output["mlm"].to(DTYPES[self.precision])
            return targets | {"mlm": [self.vocab_embedding.project(hidden, *self.decoder)]}

    def hidden_loss(self, outputs: Mapping[str, Any], count: Tensor) -> Tensor:
        """The mean squared error in each of our first `count` rows, summed.

        The rows are the decoder's inputs at masked tokens. With no head, they are the encoder's
        outputs at all tokens.
        """
        if self.has_head:
            logits: LazyLogits = outputs["mlm"]
            ours, theirs = logits.shard.own_rows(logits.hidden), self.latest["mlm"]
        else:
            ours, theirs = outputs["states"], self.latest["states"]
        error = F.linear(ours, self.weights["projection"]).float() - theirs.float()
        counted = torch.arange(len(error), device=error.device) < count
        return (error.square().sum(1) * counted).sum() / error.shape[1]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weight.data for name, weight in self.weights.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.data.copy_(state[name])


def as_given(batches: Sequence[Batch], given: Sequence[TeacherOutput]) -> Iterable[TeacherOutput]:
    """The `Outputs` of a teacher that has run already."""
    return given


class LargerModel(Teacher):
    """A model of the same family, whose step on the batch comes just before ours."""

    def __init__(self, model: Bert, precision: str) -> None:
        live = model.decoder if model.config.unpadded and not model.config.task else ()
        self._live = [each.data for each in live if each is not None]
        self._copies = [each.clone() for each in self._live]
        decoder: Any = (*self._copies, None)[:2] if live else None
        super().__init__(as_given, decoder, model.vocab_embedding, precision, None)

    def copy_decoder(self) -> None:
        """Call this before that model's step."""
        for copy, live in zip(self._copies, self._live, strict=True):
            copy.copy_(live)

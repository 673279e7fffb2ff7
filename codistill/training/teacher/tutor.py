"""The student's side of a lesson: the teacher's logits, rebuilt, and the loss on hidden states."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.losses import Shard, Sparse, Target
from codistill.training.layout import Layout
from codistill.training.precision import DTYPES, autocast
from codistill.training.teacher.lesson import Lesson


class Tutor(nn.Module):
    """Its one parameter, if any, maps the student's last hidden states to the teacher's."""

    def __init__(
        self,
        decoder: tuple[Tensor, Tensor | None] | None,
        layout: Layout,
        precision: str,
        widths: tuple[int, int] | None,
    ) -> None:
        """`decoder` is already placed. For a map, give the teacher's and the student's width."""
        super().__init__()
        self.decoder, self.layout, self.precision = decoder, layout, precision
        self.projection = None
        if widths:
            self.projection = nn.Parameter(torch.eye(*widths, device=layout.device))

    @torch.no_grad()
    def targets(self, lesson: Lesson, shard: Shard) -> dict[str, list[Target]]:
        """For each of the teacher's heads. `shard` is that of the student's own logits."""
        targets: dict[str, Any] = {"nsp": [lesson["nsp"]]} if "nsp" in lesson else {}
        if self.decoder is None:
            tokens, masses = (shard.all_rows(lesson[name]) for name in ("tokens", "masses"))
            return targets | {"mlm": [Sparse.of_top(tokens.long(), masses)]}
        with autocast(self.layout.device, self.precision):
            hidden = lesson["mlm"].to(DTYPES[self.precision])
            return targets | {"mlm": [self.layout.tables.project(hidden, *self.decoder)]}

    def hidden_loss(self, hidden: Tensor, lesson: Lesson) -> Tensor:
        """The mean squared error in each of this rank's rows, summed."""
        assert self.projection is not None
        error = F.linear(hidden, self.projection).float() - lesson["mlm"].float()
        return error.square().sum() / error.shape[1]

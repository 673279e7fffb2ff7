"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all other weights."""

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.distributed.collectives import lengthened
from codistill.distributed.dtensor import part_for, sharded_like, whole
from codistill.ops import ops_for
from codistill.ops.replay import uncaptured
from codistill.optim.adam import AdamW
from codistill.optim.optimizer import Update
from codistill.optim.parameters import Stack

MOMENTUM = 0.9
UPDATE_RMS = 0.2
"""About that of AdamW's updates, so that the two can share a rate and a weight decay."""
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


class Muon(AdamW):
    """Each rank of the team orthogonalises a share of the matrices."""

    @classmethod
    def state_keys(cls, kind: str) -> tuple[str, ...]:
        return ("momentum",) if kind == "hidden" else super().state_keys(kind)

    def update(self, stack: Stack, state: dict[str, Tensor], how: Update) -> None:
        if stack.kind != "hidden":
            # Adam multiplies the decay by the rate, so dividing it keeps the decay as it was.
            scale = self.config.embedding_lr_scale if stack.kind == "table" else 1.0
            decay = self.weight_decay(stack) / scale
            return self.adam(stack, state, how._replace(lr=how.lr * scale), decay)
        ops, like, live = ops_for(stack.gradients), stack.weights[0], 1 - how.skipped
        dtype = torch.bfloat16 if self.precision == "bf16" else stack.gradients.dtype
        updates = ops.nesterov(
            stack.gradients, state["momentum"], live / how.divisor, MOMENTUM, dtype
        )
        if stack.values is None:
            updates = torch.stack([whole(sharded_like(part, like)) for part in updates])
        updates = self._orthogonalised(updates)
        if stack.values is None:
            updates = torch.stack([part_for(like, matrix) for matrix in updates])
        lr = live * how.lr
        kept, size = 1 - lr * self.weight_decay(stack), UPDATE_RMS * max(like.shape) ** 0.5
        for part, update in stack.beside(updates):
            ops.descend(part, update, kept, lr * size)

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        if not (team := self.team):
            return orthogonalise(matrices)
        each = -(-len(matrices) // team.size())
        own = lengthened(orthogonalise(matrices[team.rank() * each :][:each]), each)
        everyones = own.new_empty((team.size(), *own.shape))
        uncaptured(lambda: dist.all_gather(list(everyones), own, group=team))
        return everyones.flatten(0, 1)[: len(matrices)]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix near to 1, by Newton-Schulz iteration."""
    norms = torch.linalg.vector_norm(
        matrices, dim=(1, 2), keepdim=True, dtype=torch.promote_types(matrices.dtype, torch.float32)
    )
    x = matrices * (1 / norms.clamp(min=1e-20)).to(matrices.dtype)
    tall = x.shape[1] > x.shape[2]
    for a, b, c in _NEWTON_SCHULZ:
        # As a completed square, a + bG + cG² needs no pass over memory besides its product.
        gram = x.mT @ x if tall else x @ x.mT
        gram.diagonal(0, 1, 2).add_(b / (2 * c))
        polynomial = torch.baddbmm(gram, gram, gram, beta=0, alpha=c)
        polynomial.diagonal(0, 1, 2).add_(a - b * b / (4 * c))
        x = x @ polynomial if tall else polynomial @ x
    return x

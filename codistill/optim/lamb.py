"""LAMB, with the maths of apex's FusedLAMB, on torch's fused Adam kernel."""

import torch
from torch import Tensor

from codistill.optim.adam import AdamW
from codistill.optim.optimizer import Update
from codistill.optim.parameters import Stack


class Lamb(AdamW):
    """`w -= lr × (‖w‖ / ‖u‖) × u`, where u is Adam's update plus the weight decay.

    The ratio is taken for each tensor. It is 1 when either norm is zero, and, unless it
    `always_trusts`, for a tensor without decay.
    """

    linear_decay, eps, always_trusts = False, 1e-6, False

    @property
    def stack_elements(self) -> int:  # type: ignore[override]
        """On a CPU, so few stay in the cache between the passes."""
        return 1 << 20 if self.parameters.values.is_cpu else super().stack_elements

    def update(self, stack: Stack, state: dict[str, Tensor], how: Update) -> None:
        if not (decay := self.weight_decay(stack)) and not self.always_trusts:
            return super().update(stack, state, how)
        weights = torch.stack(stack.parts) if stack.values is None else stack.values
        # An Adam step of size 1, taken from -decay × w, arrives at -u.
        updates = weights * -decay
        self.adam(stack, state, how._replace(lr=torch.ones_like(how.lr)), 0.0, moved=updates)
        norms = self.whole_norms(stack, weights, updates)
        lrs = torch.where((norms > 0).all(0), norms[0] / norms[1], 1) * how.lr * (1 - how.skipped)
        updates.flatten(1).mul_(lrs[:, None])
        for part, update in stack.beside(updates):
            part += update


class BertLamb(Lamb):
    """As Google's code has it."""

    always_trusts = True

"""AdamW on torch's fused kernel, and the form that it has in Google's BERT code."""

import torch
from torch import Tensor

from codistill.optim.optimizer import Optimizer, Update
from codistill.optim.parameters import Stack


class AdamW(Optimizer):
    eps = 1e-8

    @classmethod
    def state_keys(cls, kind: str) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def update(self, stack: Stack, state: dict[str, Tensor], how: Update) -> None:
        self.adam(stack, state, how, self.weight_decay(stack))

    def adam(
        self,
        stack: Stack,
        state: dict[str, Tensor],
        how: Update,
        weight_decay: float,
        moved: Tensor | None = None,
    ) -> None:
        """Advance the moments, and apply the step to the weights, or to `moved` in their place."""
        moved = stack.values if moved is None else moved
        stacked = stack.gradients, state["exp_avg"], state["exp_avg_sq"]
        if moved is None:
            tensors = [stack.parts, *map(list, stacked)]
        else:
            tensors = [[each] for each in (moved, *stacked)]
        # The kernel divides and skips as it goes, so there is no extra pass and no host sync.
        torch._fused_adamw_(  # type: ignore[call-overload]
            *tensors,
            [],
            [self.bias_correction_steps()] * len(tensors[0]),
            lr=how.lr,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            weight_decay=weight_decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=how.divisor,
            found_inf=how.skipped,
        )

    def bias_correction_steps(self) -> Tensor:
        return self.steps


class BertAdam(AdamW):
    """It has no bias correction, and clips each tensor's gradient by itself."""

    eps = 1e-6

    def divisor(self, norm: Tensor, loss_scale: Tensor) -> Tensor:
        return loss_scale

    def update(self, stack: Stack, state: dict[str, Tensor], how: Update) -> None:
        divisors = super().divisor(self.whole_norms(stack, stack.gradients).T, how.divisor)
        stack.gradients.flatten(1).div_(divisors)
        super().update(stack, state, how._replace(divisor=torch.ones_like(how.divisor)))

    def bias_correction_steps(self) -> Tensor:
        return self.steps + 1e9  # After so many updates, AdamW corrects nothing either.

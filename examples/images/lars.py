"""LARS (You et al., 2017): SGD with momentum, in which a matrix moves in step with its norm."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Lars(torch.optim.SGD):
    """Biases and BatchNorm get no decay, and plain SGD at a hundredth of the rate."""

    def __init__(
        self, weights: Iterable[Tensor], lr: float, decay: float, trust: float = 1e-3
    ) -> None:
        weights = list(weights)
        self.matrices = [weight for weight in weights if weight.ndim > 1]
        vectors = [weight for weight in weights if weight.ndim <= 1]
        groups: list[dict] = [{"params": self.matrices}, {"params": vectors, "lr": lr / 100}]
        super().__init__(groups, lr, momentum=0.9)
        self.decay, self.trust = decay, trust

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in self.matrices:
            if (gradient := weight.grad) is not None:
                size = weight.norm()
                ratio = self.trust * size / (gradient.norm() + self.decay * size)
                gradient.add_(weight, alpha=self.decay)
                gradient.mul_(torch.where((ratio > 0) & ratio.isfinite(), ratio, 1.0))
        super().step()

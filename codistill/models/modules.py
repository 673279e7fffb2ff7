"""torch's modules, run by our kernels."""

from torch import Tensor, nn

from codistill.ops import ops_for


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return ops_for(x).linear(x, self)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """It is built on the meta device, where drawing values would import torch's compiler."""


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return ops_for(x).dropout(x, self.p * self.training)

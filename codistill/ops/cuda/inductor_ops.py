"""A layer's elementwise work, fused by `torch.compile`, once for all layers and any batch."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.ops.cuda.ops import CudaOps
from codistill.ops.reference import ACTIVATIONS, Heads, turned
from codistill.ops.sequences import Sequences


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the number of tokens, which is the first size of each matrix, may change."""

    @cache
    def compiled() -> Callable[..., Any]:
        torch._dynamo.config.recompile_limit = 64  # Each model of a job has its own few forms.
        return torch.compile(function, dynamic=False)

    @wraps(function)
    def run(*arguments: Any) -> Any:
        if len(arguments[0]) < 2:  # torch would compile once more for these sizes.
            return function(*arguments)
        if not torch.is_grad_enabled():  # Then a model and its frozen peers share their kernels.
            arguments = tuple(a.detach() if isinstance(a, Tensor) else a for a in arguments)
        for each in arguments:
            if isinstance(each, Tensor) and each.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return compiled()(*arguments)

    return run


@_fused
def _add_norm(
    x: Tensor, update: Tensor, gain: Tensor, bias: Tensor | None, eps: float, dropout: float
) -> tuple[Tensor, Tensor]:
    x = x + F.dropout(update, dropout, dropout > 0)
    return x, F.layer_norm(x.float(), x.shape[1:], gain, bias, eps).to(update.dtype)


@_fused
def _gated(both: Tensor, name: str) -> Tensor:
    up, gate = both.chunk(2, 1)
    return ACTIVATIONS[name](up) * gate


_turned = _fused(turned)


class InductorOps(CudaOps):
    def add_norm(
        self, x: Tensor, update: Tensor | None, norm: nn.LayerNorm, dropout: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        if update is None:
            return super().add_norm(x, update, norm)
        return _add_norm(x, update, norm.weight, norm.bias, norm.eps, dropout)

    def activate(
        self, x: Tensor, name: str, up: nn.Linear, gate: nn.Linear | None = None
    ) -> Tensor:
        if gate is None:
            return super().activate(x, name, up)
        return _gated(self.linear(x, up, gate), name)

    def attend(self, qkv: Tensor, heads: Heads, sequences: Sequences) -> Tensor:
        if heads.rotations is not None:
            qkv = _turned(qkv, heads.rotations.index_select(0, sequences.positions))
        return super().attend(qkv, heads._replace(rotations=None), sequences)

"""The kernels for GPUs that Triton compiles, once for all layers and for any number of tokens."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, nn

from codistill.ops.cuda import muon
from codistill.ops.cuda.attention import Attention
from codistill.ops.cuda.gelu import Gelu
from codistill.ops.cuda.loss import head_loss
from codistill.ops.cuda.norm import AddNorm
from codistill.ops.cuda.ops import CudaOps
from codistill.ops.reference import Heads, Objective, Scores
from codistill.ops.sequences import Sequences


class TritonOps(CudaOps):
    loss_chunks = 8

    def weight_gradient(self, total: Tensor, upstream: Tensor, x: Tensor, add: bool) -> None:
        """cuBLAS adds to the fp32 total as it goes."""
        finer: Any = {} if total.dtype == x.dtype else {"out_dtype": total.dtype}
        torch.addmm(total, upstream[:, : len(total)].T, x, beta=int(add), out=total, **finer)

    def add_norm(
        self, x: Tensor, update: Tensor | None, norm: nn.LayerNorm, dropout: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        lowered = torch.is_autocast_enabled(x.device.type)
        dtype = torch.get_autocast_dtype(x.device.type) if lowered else x.dtype
        return AddNorm.apply(
            x.contiguous(), update, norm.weight, norm.bias, norm.eps, dropout, dtype
        )

    def activate(
        self, x: Tensor, name: str, up: nn.Linear, gate: nn.Linear | None = None
    ) -> Tensor:
        if name != "gelu":
            return super().activate(x, name, up, gate)
        return Gelu.apply(self.linear(x, *filter(None, (up, gate))), gate is not None)

    def attend(self, qkv: Tensor, heads: Heads, sequences: Sequences) -> Tensor:
        size, rotations = qkv.shape[-1], heads.rotations
        halves = 1 if rotations is None else 2
        # The kernel's heads are a power of two wide, so zeros fill up each half of any others.
        if lacking := (max(16, triton.next_power_of_2(size)) - size) // halves:
            qkv = F.pad(qkv.unflatten(-1, (halves, -1)), (0, lacking)).flatten(-2)
            rotations = None if rotations is None else F.pad(rotations, (0, lacking))
        window = sequences.max_length if heads.window is None else heads.window
        context = Attention.apply(
            qkv, sequences.bounds, rotations, window, size**-0.5, heads.dropout
        )
        if lacking:
            return context.unflatten(-1, (halves, -1))[..., :-lacking].flatten(-2)
        return context

    def head_loss(
        self, own: Scores, target: Scores | None, classes: int, labels: Tensor, how: Objective
    ) -> tuple[Tensor, Tensor | None]:
        assert own.bias is None and (target is None or target.bias is None)
        return head_loss(own.logits, target and target.logits, classes, labels, how), None

    def nesterov(
        self, gradients: Tensor, momentum: Tensor, scale: Tensor, decay: float, dtype: torch.dtype
    ) -> Tensor:
        result, count = torch.empty_like(gradients, dtype=dtype), gradients.numel()
        programs = triton.cdiv(count, muon.BLOCK.value)
        muon.nesterov[programs,](gradients, momentum, result, scale, decay, count)
        return result

    def descend(self, weights: Tensor, step: Tensor, kept: Tensor, rate: Tensor) -> None:
        programs = triton.cdiv(count := weights.numel(), muon.BLOCK.value)
        muon.descend[programs,](weights, step.contiguous(), kept, rate, count)

"""The kernels for GPUs that torch brings, and so need no compiler."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from codistill.ops.reference import Heads, Ops, rotated
from codistill.ops.sequences import Sequences


def why_not_triton(device: torch.device) -> str | None:
    """Triton itself would find out only in the first step, and say so at great length."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "compiling needs a GPU as new as the A100"
    if not (torch.version.cuda or torch.version.hip) or not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler (gcc, clang, or one that $CC names)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers (Python.h)"
    return None


class CudaOps(Ops):
    def linear(self, x: Tensor, *modules: nn.Linear) -> Tensor:
        """Inside `Parameters.lowered`, no weight is cast or joined, and no gradient is copied."""
        if not hasattr(modules[0].weight, "lowered"):
            return super().linear(x, *modules)
        weights: list[Any] = [each.weight for each in modules]
        biases: list[Any] = [each.bias for each in modules if each.bias is not None]
        return _Linear.apply(x.to(weights[0].lowered.dtype), weights[0], weights, biases, self)

    def add_rows(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        """`index_add_` sums in no fixed order, so a resumed run would differ in its rounding."""
        table += torch.ops.aten.embedding_dense_backward(rows, indices, len(table), -1, False)

    def attend(self, qkv: Tensor, heads: Heads, sequences: Sequences) -> Tensor:
        size, longest = qkv.shape[-1], sequences.max_length
        suited = qkv.element_size() == 2 and size % 8 == 0 and size <= 128
        if not suited or not torch.backends.cuda.is_flash_attention_available():
            return super().attend(qkv, heads, sequences)
        window = heads.window if heads.window is not None and heads.window < longest - 1 else None
        # The operator beneath torch's `varlen_attn`, whose public form takes no dropout.
        return torch.ops.aten._flash_attention_forward(
            *rotated(qkv, heads, sequences),
            *(sequences.cu_seqlens, sequences.cu_seqlens, longest, longest, heads.dropout),
            is_causal=False,
            return_debug_mask=False,
            window_size_left=window,
            window_size_right=window,
        )[0]


class _Linear(torch.autograd.Function):
    """It adds straight to the parameters' gradients. The `first` only tells autograd of them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, first: Tensor, weights: list[Any], biases: list[Any], ops: Ops
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = _joined([each.lowered for each in weights])
        ctx.weights, ctx.biases, ctx.ops = weights, biases, ops
        if not biases:
            return x @ ctx.weight.T
        return torch.addmm(_joined([each.lowered for each in biases]), x, ctx.weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        ctx.ops.weight_gradient(_joined([each.grad for each in ctx.weights]), upstream, x, add=True)
        if ctx.biases:
            total = _joined([each.grad for each in ctx.biases])
            total += upstream.sum(0, dtype=total.dtype)
        return upstream @ ctx.weight, None, None, None, None


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Tensors that follow each other in memory, as one."""
    first, last = parts[0], parts[-1]
    assert last.storage_offset() - first.storage_offset() == (len(parts) - 1) * first.numel()
    return first.as_strided((len(parts) * len(first), *first.shape[1:]), first.stride())

"""Attention on a CPU as one fused kernel, which also turns the queries and keys."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from codistill.ops.cpu import kernels
from codistill.ops.cpu.dropout import heads_mask, keep_factor
from codistill.ops.reference import Heads
from codistill.ops.sequences import Sequences


def attend(
    projected: Tensor,
    heads: Heads,
    sequences: Sequences,
    queries: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """From `[tokens, 3, heads, size]` to `[tokens, heads × size]`.

    `queries` may hold some tokens' indices and their `[rows, heads × size]`. Then `projected`
    has only keys and values, and the result has only those rows. A part of a model's heads gets
    the dropout masks that it would get among all of them.
    """
    tokens, query = queries or (None, None)
    mask = None
    if heads.dropout:
        shapes = (torch.Size((count, heads.number, n, n)) for count, n in sequences.runs)
        masks = [heads_mask(shape, heads.dropout, *heads.part).flatten() for shape in shapes]
        mask = masks[0] if len(masks) == 1 else torch.cat(masks)
    settings = {
        "sequences": len(sequences.cu_seqlens) - 1,
        "max_length": sequences.max_length,
        "heads": heads.number,
        "size": projected.shape[3],
        "window": sequences.max_length if heads.window is None else heads.window,
        "keep_factor": keep_factor(heads.dropout),
        "query_count": len(projected if query is None else query),
    }
    projected = kernels.readable(projected)
    query = None if query is None else query.to(projected.dtype)
    inputs = projected, query, tokens, sequences.cu_seqlens, heads.rotations, mask
    return _Attention.apply(settings, *inputs)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: dict[str, Any], *inputs: Any) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*inputs)
        context = inputs[0].new_empty(settings["query_count"], settings["heads"] * settings["size"])
        _run(settings, inputs, context)
        return context

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [None if each is None else torch.empty_like(each) for each in inputs[:2]]
        d_query, d_key, d_value = _addresses(*gradients)
        settings = ctx.settings | {"d_query": d_query, "d_key": d_key, "d_value": d_value}
        _run(settings, inputs, upstream.contiguous())
        return None, *gradients, None, None, None, None


def _run(settings: dict[str, Any], inputs: tuple[Any, ...], context: Tensor) -> None:
    projected, query, *others = inputs
    arguments = _Arguments(**settings, context=kernels.address(context))
    arguments.query, arguments.key, arguments.value = _addresses(projected, query)
    arguments.key_stride = projected.shape[1:].numel()
    arguments.query_stride = arguments.key_stride if query is None else context.shape[1]
    for name, tensor in zip(("tokens", "cu_seqlens", "freqs_cis", "mask"), others, strict=True):
        setattr(arguments, name, kernels.address(tensor))
    kernels.run("attention", arguments, dtype=projected.dtype)


def _addresses(projected: Any, query: Tensor | None) -> tuple[int | None, int, int]:
    """Of the first token's query, key and value."""
    first = kernels.address(projected if query is None else query)
    return first, projected[0, -2].data_ptr(), projected[0, -1].data_ptr()


class _Arguments(ctypes.Structure):
    """`Arguments` in attention.cpp."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("sequences", "max_length", "heads", "size")),
        *((name, ctypes.c_int64) for name in ("window", "query_count")),
        *((name, ctypes.c_int64) for name in ("query_stride", "key_stride")),
        *((name, ctypes.c_void_p) for name in ("query", "key", "value", "context")),
        *((name, ctypes.c_void_p) for name in ("d_query", "d_key", "d_value")),
        *((name, ctypes.c_void_p) for name in ("cu_seqlens", "tokens", "freqs_cis", "mask")),
        ("keep_factor", ctypes.c_float),
    )

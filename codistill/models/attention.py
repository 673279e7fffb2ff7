"""Self-attention over unpadded sequences, by the fastest kernel that honours dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.models.batch import Batch
from codistill.models.config import BertConfig
from codistill.models.cpu_attention import cpu_attend
from codistill.models.rotary import join_paired, rotate
from codistill.ops.cpu.dropout import heads_mask, keep_factor
from codistill.ops.cpu.matmul import Linear, library_for, linear


class SelfAttention(nn.Module):
    """Query, key and value come from one multiplication, but remain three parameters.

    LAMB takes a trust ratio for each tensor, so one fused parameter would change the update.
    """

    part = 0, 1
    """`(index, count)`, if its heads are one of `count` equal parts of a wider model's."""

    def __init__(
        self, config: BertConfig, bias: bool, dropout: float, window: int | None = None
    ) -> None:
        super().__init__()
        width = config.hidden_size
        self.input = nn.Identity()
        self.query, self.key, self.value, self.out = (Linear(width, width, bias) for _ in range(4))
        self.heads, self.dropout, self.window = config.num_attention_heads, dropout, window

    def project(self, x: Tensor, freqs_cis: Tensor | None = None) -> Tensor:
        """From `[tokens, width]` to `[tokens, 3, heads, size]`, with any rotary `freqs_cis`."""
        parts = self.query, self.key, self.value
        qkv = self._joined(self.input(x), *parts, pairs=freqs_cis is not None)
        # On CPUs, small half-precision products of ever-changing shapes are slower than fp32.
        if qkv.is_cpu and qkv.element_size() == 2:
            qkv = qkv.float()
        return qkv if freqs_cis is None else rotate(qkv, freqs_cis)

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        """The context, to which the layer then applies `out`."""
        with torch.autocast("cpu", enabled=False):
            dropout = self.dropout if self.training else 0.0
            return attend(qkv, batch, dropout, self.window, self.part)

    def by_cpu_kernel(
        self, x: Tensor, batch: Batch, keep: Tensor | None, freqs_cis: Tensor | None = None
    ) -> Tensor:
        """`project` and `forward` together. With `keep`, only those tokens have queries."""
        x, queries = self.input(x), None
        if keep is None:
            projected = self._joined(x, self.query, self.key, self.value)
        else:
            projected = self._joined(x, self.key, self.value)
            queries = keep, self._joined(x.index_select(0, keep), self.query)[:, 0]
        dropout = self.dropout if self.training else 0.0
        return cpu_attend(projected, batch, dropout, self.window, self.part, freqs_cis, queries)

    def _joined(self, x: Tensor, *parts: Linear, pairs: bool = False) -> Tensor:
        """`[tokens, len(parts), heads, size]`, by one multiplication."""

        def join(parameters: list[Tensor]) -> Tensor:
            return join_paired(*parameters, heads=self.heads) if pairs else torch.cat(parameters)

        weight = join([part.weight for part in parts])
        bias = None if self.query.bias is None else join([part.bias for part in parts])
        return linear(x, weight, bias).unflatten(1, (len(parts), self.heads, -1))


def attend(
    qkv: Tensor, batch: Batch, dropout: float, window: int | None, part: tuple[int, int] = (0, 1)
) -> Tensor:
    """From `[tokens, 3, heads, size]` to `[tokens, heads × size]`.

    A token sees its own sequence, and with `window` only that far to each side. On a CPU, a
    `part` of the heads gets the dropout masks that it would get among all of them.
    """
    if window is not None and window >= batch.max_length - 1:
        window = None
    if has_flash(qkv.device, qkv.dtype, qkv.shape[-1]):
        return flash_attend(qkv, batch, dropout, window)
    if not qkv.is_cpu and len(batch.runs) > 1:
        return padded_attend(qkv, batch, dropout, window)
    sizes = [count * length for count, length in batch.runs]
    contexts = []
    for run, (count, length) in zip(qkv.split(sizes), batch.runs, strict=True):
        run = run.unflatten(0, (count, length))
        bias = None if window is None else _window_bias(length, window, qkv)
        if dropout and qkv.is_cpu:
            context = _DropoutAttention.apply(run, bias, dropout, part)
        else:
            query, key, value = (part.transpose(1, 2) for part in run.unbind(2))
            context = F.scaled_dot_product_attention(query, key, value, bias, dropout)
        contexts.append(context.transpose(1, 2).reshape(count * length, -1))
    return contexts[0] if len(contexts) == 1 else torch.cat(contexts)


def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and dtype in (torch.float16, torch.bfloat16)
        and head_size % 8 == 0
        and head_size <= 128
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def flash_attend(qkv: Tensor, batch: Batch, dropout: float, window: int | None) -> Tensor:
    # The operator beneath torch's `varlen_attn`, whose public form takes no dropout.
    context = torch.ops.aten._flash_attention_forward(
        *qkv.unbind(1),
        batch.cu_seqlens,
        batch.cu_seqlens,
        batch.max_length,
        batch.max_length,
        dropout,
        is_causal=False,
        return_debug_mask=False,
        window_size_left=window,
        window_size_right=window,
    )[0]
    return context.flatten(1)


def padded_attend(qkv: Tensor, batch: Batch, dropout: float, window: int | None) -> Tensor:
    """Where flash cannot run, padding costs a GPU less than a launch for each length would."""
    shape = batch.sequences, batch.max_length
    if (window, qkv.dtype) not in batch.biases:
        batch.biases[window, qkv.dtype] = _padded_bias(batch, window, qkv)
    bias, slots = batch.biases[window, qkv.dtype], batch.slots
    padded = qkv.new_zeros((shape[0] * shape[1], *qkv.shape[1:])).index_copy_(0, slots, qkv)
    query, key, value = (part.transpose(1, 2) for part in padded.unflatten(0, shape).unbind(2))
    context = F.scaled_dot_product_attention(query, key, value, bias, dropout)
    return context.transpose(1, 2).flatten(0, 1).flatten(1).index_select(0, slots)


def _padded_bias(batch: Batch, window: int | None, like: Tensor) -> Tensor:
    places = torch.arange(batch.max_length, device=like.device)
    seen = places < batch.cu_seqlens.diff()[:, None, None, None]
    if window is not None:  # Padding sees itself, since a softmax over nothing is NaN.
        distance = (places - places[:, None]).abs()
        seen = (seen & (distance <= window)) | (distance == 0)
    return like.new_full(seen.shape, -torch.inf).masked_fill_(seen, 0)


def _window_bias(length: int, window: int, like: Tensor) -> Tensor:
    far = like.new_full((length, length), -torch.inf)
    return far.triu(window + 1) + far.tril(-window - 1)


class _DropoutAttention(torch.autograd.Function):
    """Attention with dropout on CPUs, where torch's fused kernel takes none.

    Beside torch's fallback it draws cheaper masks and keeps 5 bytes for each weight, not 12.
    """

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, bias: Tensor | None, rate: float, part: tuple[int, int] = (0, 1)
    ) -> Tensor:
        parts = qkv.permute(2, 0, 3, 1, 4).clone(memory_format=torch.contiguous_format)
        query, key, value = parts  # each [sequences, heads, length, size]
        with library_for(query, key.mT):
            scores = query.mul_(qkv.shape[-1] ** -0.5) @ key.mT
            if bias is not None:
                scores += bias
            weights = scores.softmax(-1)
            mask, ctx.factor = heads_mask(weights.shape, rate, *part), keep_factor(rate)
            ctx.save_for_backward(parts, weights, mask)
            return (scores.copy_(mask).mul_(weights) @ value).mul_(ctx.factor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        parts, weights, mask = ctx.saved_tensors
        query, key, value = parts
        gradients = torch.empty_like(parts)
        d_query, d_key, d_value = gradients
        upstream = upstream.contiguous() * ctx.factor
        kept = mask.to(weights.dtype).mul_(weights)
        with library_for(query, key.mT):
            torch.matmul(kept.mT, upstream, out=d_value)
            d_scores = kept.mul_(upstream @ value.mT)
            d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
            torch.matmul(d_scores, key, out=d_query).mul_(parts.shape[-1] ** -0.5)
            torch.matmul(d_scores.mT, query, out=d_key)
        return gradients.permute(1, 3, 0, 2, 4), None, None, None

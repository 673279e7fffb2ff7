"""The kernels for CPUs: those that need only torch and NumPy, and those that are compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from codistill.ops.cpu import kernels, matmul
from codistill.ops.cpu.attention import attend
from codistill.ops.cpu.dropout import dropout, heads_mask, keep_factor
from codistill.ops.reference import Heads, Objective, Ops, Scores, joined_parameters, rotated
from codistill.ops.sequences import Sequences


class CpuOps(Ops):
    def linear(self, x: Tensor, *modules: nn.Linear) -> Tensor:
        return matmul.linear(x, *joined_parameters(modules))

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        return matmul.matmul(left, right, bias)

    def weight_gradient(self, total: Tensor, upstream: Tensor, x: Tensor, add: bool) -> None:
        if x.dtype == total.dtype:
            with matmul.library_for(upstream.T, x):
                total.addmm_(upstream[:, : len(total)].T, x, beta=int(add))
        else:
            (total.add_ if add else total.copy_)(matmul.weight_gradient(upstream, x)[: len(total)])

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return dropout(x, rate) if rate else x

    def attend(self, qkv: Tensor, heads: Heads, sequences: Sequences) -> Tensor:
        """With the same dropout masks as the compiled kernel, which torch's would not take."""
        # Small half-precision products of ever-changing shapes are slower than fp32 ones.
        with torch.autocast("cpu", enabled=False):
            if not heads.dropout:
                return super().attend(qkv.float(), heads, sequences)
            contexts, sizes = [], [count * length for count, length in sequences.runs]
            runs = torch.stack(rotated(qkv.float(), heads, sequences)).split(sizes, 1)
            for run, shape in zip(runs, sequences.runs, strict=True):
                query, key, value = run.unflatten(1, shape).transpose(2, 3)
                scores, places = query @ key.mT * qkv.shape[-1] ** -0.5, torch.arange(shape[1])
                if heads.window is not None:
                    scores.masked_fill_((places - places[:, None]).abs() > heads.window, -torch.inf)
                weights = scores.softmax(-1) * heads_mask(scores.shape, heads.dropout, *heads.part)
                contexts.append((weights @ value).transpose(1, 2).flatten(0, 1))
            return torch.cat(contexts) * keep_factor(heads.dropout)


class FusedCpuOps(CpuOps):
    adds_bias, loss_chunks = True, 4

    def activate(
        self, x: Tensor, name: str, up: nn.Linear, gate: nn.Linear | None = None
    ) -> Tensor:
        if name != "gelu" or gate is None:
            return super().activate(x, name, up, gate)
        return _Geglu.apply(*(kernels.readable(self.linear(x, each)) for each in (up, gate)))

    def attention(
        self,
        x: Tensor,
        projections: Sequence[nn.Linear],
        heads: Heads,
        sequences: Sequences,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Only the tokens to keep get queries."""
        queries = None
        if keep is not None:
            query, *projections = projections
            queries = keep, self.linear(x.index_select(0, keep), query)
        projected = self.linear(x, *projections).unflatten(1, (len(projections), heads.number, -1))
        return attend(projected, heads, sequences, queries)

    def head_loss(
        self, own: Scores, target: Scores | None, classes: int, labels: Tensor, how: Objective
    ) -> tuple[Tensor, Tensor | None]:
        if (target and how.temperature != 1) or not (labels >= 0).all():
            return super().head_loss(own, target, classes, labels, how)
        assert (labels < classes).all()  # The kernel writes at them.
        halved = all(each.logits.dtype == torch.bfloat16 for each in (own, target or own))
        dtype, scale = torch.bfloat16 if halved else torch.float32, float(how.scale)
        ours = _arguments(own, dtype)
        theirs = _arguments(target, dtype) if target else (None, 0, None)
        losses = torch.empty(len(labels), 2, dtype=torch.float32)
        d_bias = losses.new_zeros(torch.get_num_threads(), classes)
        kernels.run(
            "head_loss",
            *(len(labels), classes, losses, d_bias),
            *(*ours, labels.long().contiguous(), scale * how.weight),
            *(*theirs, scale * how.kl_weight, how.reverse, how.drop_broken_targets),
            dtype=dtype,
        )
        if ours[0] is not own.logits:
            own.logits.copy_(ours[0])
        return losses, d_bias.sum(0)


def _arguments(scores: Scores, dtype: torch.dtype) -> tuple[Tensor, int, Tensor | None]:
    logits, bias = scores.logits.to(dtype).contiguous(), scores.bias
    return logits, logits.shape[1], None if bias is None else bias.float().contiguous()


class _Geglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        kernels.run("geglu", x.numel(), x, gate, result := torch.empty_like(x), dtype=x.dtype)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, gate = ctx.saved_tensors
        gradients = torch.empty_like(x), torch.empty_like(gate)
        tensors = x, gate, upstream.contiguous(), *gradients
        kernels.run("geglu_backward", x.numel(), *tensors, dtype=x.dtype)
        return gradients

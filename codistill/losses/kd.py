"""The public distillation losses, on whole logits or on one rank's share of the vocabulary."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from codistill.distributed.dtensor import local, whole
from codistill.errors import InputError
from codistill.losses.divergence import Chunk, Divergence, whole_kl
from codistill.losses.fused import head_loss, without_autocast
from codistill.losses.logits import LazyLogits, VocabShard, row_chunks
from codistill.losses.terms import Term
from codistill.ops.reference import FLOOR, floored

# With no product to feed, a chunk is best small enough to stay in a CPU's cache.
_CPU_CHUNK = 1 << 18


def kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
    group: ProcessGroup | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """The mean over rows of T² × KL(teacher ‖ student), or of KL(student ‖ teacher) if `reverse`.

    The result is accumulated in at least fp32, is zero when no row counts, and sends no
    gradient to the teacher. Columns at -inf in both take no part.

    Args:
        student_logits, teacher_logits: `[..., classes]`, or DTensors sharded along the classes.
        group: The ranks among which the classes are shared out, in shards of any widths. All
            pass the same rows and mask, get the whole loss, and call backward on it. That takes
            one all-gather of three numbers a row, and nothing in the backward pass.
        mask: The rows that count, of shape `[...]`. The others are never read.
        vocab_size: Columns from this one on are padding. With a `group`, the shards must then
            be equally wide.
    """
    if student_logits.shape != teacher_logits.shape:
        raise InputError(
            f"the student's logits are {list(student_logits.shape)} "
            f"but the teacher's are {list(teacher_logits.shape)}"
        )
    divergence = Divergence(temperature=temperature, reverse=reverse)
    group, real = _layout(student_logits, teacher_logits, -1, group, vocab_size)
    rows = _counted(student_logits, mask)
    own, theirs = _rows(local(student_logits)), _rows(local(teacher_logits).detach())
    if not real:  # A shard with no class still takes part, with one that has no probability.
        own, theirs = (F.pad(t[:, :0], (0, 1), value=-torch.inf) for t in (own, theirs))
    if group is not None:
        return _ShardedLoss.apply(own, theirs, rows, max(1, real), divergence, VocabShard(group))
    own, theirs = (_take(t[:, :real] if real < t.shape[1] else t, rows) for t in (own, theirs))
    return head_loss(own, [Term([theirs], divergence)], 1 / max(1, len(own))).total


def fused_kd_loss(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    reverse: bool = False,
    group: ProcessGroup | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """`kd_loss` of `hidden @ weight.T + bias` on both sides, without ever holding those logits.

    Hidden states are `[..., width]`, and the two widths may differ. Weights are
    `[classes, width]`: whole, this rank's rows with a `group`, or DTensors sharded along the
    classes. Products run at the autocast precision.

    Sharded, every rank passes the same hidden states. The forward pass takes one all-gather of
    three numbers a row for each chunk of rows, and the backward pass sums the hidden states'
    gradient over the group.
    """
    for side, hidden, weight in (
        ("student", student_hidden, student_weight),
        ("teacher", teacher_hidden, teacher_weight),
    ):
        wanted = (*student_hidden.shape[:-1], weight.shape[-1]), len(student_weight)
        if weight.ndim != 2 or (hidden.shape, len(weight)) != wanted:
            raise InputError(
                f"the {side}'s hidden states are {list(hidden.shape)} and its weight is "
                f"{list(weight.shape)}; expected [..., width] and [classes, width], with the "
                "same rows and classes on both sides"
            )
    divergence = Divergence(temperature=temperature, reverse=reverse)
    group, real = _layout(student_weight, teacher_weight, 0, group, vocab_size)
    rows = _counted(student_hidden, mask)

    def project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        weight, bias = local(weight), None if bias is None else floored(local(bias))
        if real < len(weight):
            weight, bias = weight[:real], None if bias is None else bias[:real]
        if not real:
            weight = F.pad(weight, (0, 0, 0, 1))
            bias = F.pad(weight.new_zeros(0).float() if bias is None else bias, (0, 1), value=FLOOR)
        return LazyLogits(hidden, weight, bias, VocabShard(group))

    own, theirs = (_take(_rows(whole(h)), rows) for h in (student_hidden, teacher_hidden))
    if group is not None:
        own = _SumGradient.apply(own, group)
    target = project(theirs, teacher_weight, teacher_bias)
    logits = project(own, student_weight, student_bias)
    return head_loss(logits, [Term([target], divergence)], 1 / max(1, len(own))).total


def _layout(
    student: Tensor, teacher: Tensor, dim: int, group: ProcessGroup | None, vocab_size: int | None
) -> tuple[ProcessGroup | None, int]:
    """The group that shares the classes in `dim`, and how many of this rank's are not padding."""
    width = local(student).shape[dim]
    stride = width
    if isinstance(student, DTensor) or isinstance(teacher, DTensor):
        group = _group_of(student, teacher, dim % student.ndim)
        stride = -(-student.shape[dim] // (group.size() if group else 1))
    if vocab_size is None:
        return group, width
    if vocab_size < 1:
        raise InputError(f"vocab_size must be positive, not {vocab_size}")
    return group, max(0, min(width, vocab_size - stride * (group.rank() if group else 0)))


def _group_of(student: Tensor, teacher: Tensor, dim: int) -> ProcessGroup | None:
    found = [getattr(tensor, "placements", None) for tensor in (student, teacher)]
    if isinstance(student, DTensor) and isinstance(teacher, DTensor):
        # For each axis of the mesh that is not replicated, the dimension that it cuts, if any.
        ours, theirs = (
            {
                axis: placement.dim % student.ndim if placement.is_shard() else None  # type: ignore[attr-defined]
                for axis, placement in enumerate(tensor.placements)
                if not placement.is_replicate()
            }
            for tensor in (student, teacher)
        )
        alike = ours == theirs and student.device_mesh == teacher.device_mesh
        if alike and list(ours.values()) in ([], [dim]):
            return student.device_mesh.get_group(*ours) if ours else None
    raise InputError(
        f"the student's placements are {found[0]} and the teacher's are {found[1]}; both must be "
        "DTensors on one mesh, sharded along the classes on one axis and otherwise replicated"
    )


def _counted(tensor: Tensor, mask: Tensor | None) -> Tensor | None:
    """The indices of the rows that count, or None for all."""
    if mask is None:
        return None
    if mask.shape != tensor.shape[:-1]:
        raise InputError(
            f"the mask is {list(mask.shape)} but the rows are {list(tensor.shape[:-1])}"
        )
    return whole(mask).reshape(-1).nonzero()[:, 0].to(tensor.device)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _take(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


class _ShardedLoss(torch.autograd.Function):
    """Sums up every chunk before its one collective, and goes over them again for the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor,
        theirs: Tensor,
        rows: Tensor | None,
        real: int,
        divergence: Divergence,
        shard: VocabShard,
    ) -> Tensor:
        ctx.count = len(own if rows is None else rows)
        ctx.spans = row_chunks(own[: ctx.count], _CPU_CHUNK)
        ctx.rows, ctx.real, ctx.divergence, ctx.shard = rows, real, divergence, shard
        with without_autocast(own.device):
            summary = [_ShardedLoss.chunk(ctx, own, theirs, span).summary for span in ctx.spans]
            summaries = shard.stack(torch.cat(summary, 1))
            kl = whole_kl(summaries[:, 0], summaries[:, 1], summaries[:, 2], divergence.reverse)
        ctx.save_for_backward(own, theirs, summaries)
        return kl.sum() * (divergence.temperature**2 / max(1, ctx.count))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        own, theirs, summaries = ctx.saved_tensors
        all_written = ctx.rows is None and ctx.real == own.shape[1]
        gradient = (own.new_empty if all_written else own.new_zeros)(own.shape)
        real, scale = gradient[:, : ctx.real], upstream / max(1, ctx.count)
        with without_autocast(own.device):
            for span in ctx.spans:
                out = real[span] if ctx.rows is None else torch.empty_like(real[span])
                _ShardedLoss.chunk(ctx, own, theirs, span).finish(summaries[..., span], scale, out)
                if ctx.rows is not None:
                    real[ctx.rows[span]] = out
        return gradient, None, None, None, None, None

    @staticmethod
    def chunk(ctx: Any, own: Tensor, theirs: Tensor, span: slice) -> Chunk:
        rows = span if ctx.rows is None else ctx.rows[span]
        own, theirs = (floored(tensor[rows, : ctx.real]) for tensor in (own, theirs))
        return Chunk(own, [([theirs.to(own.dtype)], ctx.divergence)], ctx.shard)


class _SumGradient(torch.autograd.Function):
    """For a tensor that every rank has, and whose gradient each rank has a part of."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        upstream = upstream.clone(memory_format=torch.contiguous_format)
        if upstream.numel():
            dist.all_reduce(upstream, group=ctx.group)
        return upstream, None

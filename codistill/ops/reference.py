"""Every kernel in plain torch. This runs on any device, and the others are tested against it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.ops.sequences import Sequences

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}
FLOOR = -1e30
"""This stands in for -inf. Its probability is still exactly zero, but 0 × it is not NaN."""


class Heads(NamedTuple):
    """A token sees its own sequence, and with a `window` only that far to each side."""

    number: int
    window: int | None = None
    dropout: float = 0.0
    rotations: Tensor | None = None  # [max_length, (cosine, sine), size / 2]
    part: tuple[int, int] = (0, 1)
    """`(index, count)`, if these are one of `count` equal parts of a wider model's heads."""


class Scores(NamedTuple):
    """Logits, to which a bias may still have to be added. Padding may follow the classes."""

    logits: Tensor
    bias: Tensor | None = None


class Objective(NamedTuple):
    """`scale × (weight × cross-entropy + kl_weight × T² × KL)`, summed over rows."""

    scale: Tensor
    weight: float
    kl_weight: float = 0.0
    temperature: float = 1.0
    reverse: bool = False
    drop_broken_targets: bool = False


class Ops:
    adds_bias = False
    """Whether `head_loss` is faster if the product that made its logits leaves the bias out."""
    loss_chunks = 1
    """A `head_loss` that makes no copies can take this many of the usual chunks at once."""

    def linear(self, x: Tensor, *modules: nn.Linear) -> Tensor:
        """These modules' outputs side by side, by one product."""
        return F.linear(x, *joined_parameters(modules))

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        """`left @ right + bias`, where no gradient is needed."""
        return left @ right if bias is None else torch.addmm(bias, left, right)

    def weight_gradient(self, total: Tensor, upstream: Tensor, x: Tensor, add: bool) -> None:
        """Write or add `upstream.T @ x` to `total`, which may be finer and lack the last rows."""
        (total.add_ if add else total.copy_)((upstream.T @ x)[: len(total)])

    def add_rows(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        table.index_add_(0, indices, rows)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate) if rate else x

    def add_norm(
        self, x: Tensor, update: Tensor | None, norm: nn.LayerNorm, dropout: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """`x` plus the `update` after dropout, and the norm of that sum."""
        if update is not None:
            x = x + self.dropout(update, dropout)
        return x, norm(x)

    def norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        return self.add_norm(x, None, norm)[1]

    def activate(
        self, x: Tensor, name: str, up: nn.Linear, gate: nn.Linear | None = None
    ) -> Tensor:
        """`activation(up(x)) × gate(x)`."""
        activated = ACTIVATIONS[name](self.linear(x, up))
        return activated if gate is None else activated * self.linear(x, gate)

    def attention(
        self,
        x: Tensor,
        projections: Sequence[nn.Linear],
        heads: Heads,
        sequences: Sequences,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Self-attention by the query, key and value `projections`, at the tokens to `keep`."""
        qkv = self.linear(x, *projections).unflatten(1, (3, heads.number, -1))
        with _own_random_numbers(heads, x.device):
            context = self.attend(qkv, heads, sequences).flatten(1)
        return context if keep is None else context.index_select(0, keep)

    def attend(self, qkv: Tensor, heads: Heads, sequences: Sequences) -> Tensor:
        """From `[tokens, 3, heads, size]`, which it may overwrite, to `[tokens, heads, size]`."""
        shape, slots = (len(sequences.cu_seqlens) - 1, sequences.max_length), sequences.slots
        places = torch.arange(shape[1], device=qkv.device)
        seen = places < sequences.cu_seqlens.diff()[:, None, None, None]
        if heads.window is not None:  # Padding sees itself, since a softmax over nothing is NaN.
            distance = (places - places[:, None]).abs()
            seen = (seen & (distance <= heads.window)) | (distance == 0)
        blank = qkv.new_zeros((shape[0] * shape[1], *qkv.shape[2:]))
        query, key, value = (
            blank.index_copy(0, slots, part).unflatten(0, shape).transpose(1, 2)
            for part in rotated(qkv, heads, sequences)
        )
        context = F.scaled_dot_product_attention(query, key, value, seen, heads.dropout)
        return context.transpose(1, 2).flatten(0, 1).index_select(0, slots)

    def head_loss(
        self, own: Scores, target: Scores | None, classes: int, labels: Tensor, how: Objective
    ) -> tuple[Tensor, Tensor | None]:
        """Replace `own.logits` by their gradient. Rows whose label is negative weigh nothing.

        Returns each row's cross-entropy and T² × KL, and perhaps the gradient's sum over rows.
        """
        logits, counted = _whole(own, classes), (labels >= 0)[:, None]
        log, labels = logits.log_softmax(1), labels.clamp(min=0)[:, None]
        entropy = -log.gather(1, labels)
        gradient = log.exp_().scatter_(1, labels, -1, reduce="add").mul_(how.weight)
        kl = torch.zeros_like(entropy)
        if target is not None:
            ours = (logits / how.temperature).log_softmax(1)
            theirs = (_whole(target, classes) / how.temperature).log_softmax(1)
            if how.drop_broken_targets:
                theirs = torch.where(theirs.isnan(), ours, theirs)
            if how.reverse:
                kl = (ours.exp() * (ours - theirs)).sum(1, keepdim=True)
                slope = ours.exp() * (ours - theirs - kl)
            else:
                kl = (theirs.exp() * (theirs - ours)).sum(1, keepdim=True)
                slope = ours.exp() - theirs.exp()
            gradient.add_(slope, alpha=how.kl_weight * how.temperature)
        torch.mul(gradient, how.scale * counted, out=own.logits[:, :classes])
        return torch.cat((entropy, kl * how.temperature**2), 1) * counted, None

    def nesterov(
        self, gradients: Tensor, momentum: Tensor, scale: Tensor, decay: float, dtype: torch.dtype
    ) -> Tensor:
        """Average `gradients × scale` into the momentum, and return Nesterov's look ahead.

        It may overwrite the gradients. Unless `scale` is positive, they go unused.
        """
        gradients.mul_(scale).nan_to_num_(0, 0, 0)
        momentum.lerp_(gradients, (scale > 0).to(momentum.dtype) * (1 - decay))
        return gradients.lerp_(momentum, decay).to(dtype)

    def descend(self, weights: Tensor, step: Tensor, kept: Tensor, rate: Tensor) -> None:
        weights.mul_(kept).addcmul_(step, rate, value=-1)


def joined_parameters(modules: Sequence[nn.Linear]) -> tuple[Tensor, Tensor | None]:
    if len(modules) == 1:
        return modules[0].weight, modules[0].bias
    weight = torch.cat([each.weight for each in modules])
    return weight, None if modules[0].bias is None else torch.cat([each.bias for each in modules])


def rotary_table(length: int, size: int, theta: float, device: torch.device) -> Tensor:
    frequencies = 1.0 / theta ** (torch.arange(0, size, 2, device=device) / size)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1)


def rotated(qkv: Tensor, heads: Heads, sequences: Sequences) -> tuple[Tensor, ...]:
    """The queries, keys and values."""
    if heads.rotations is None:
        return qkv.unbind(1)
    return turned(qkv, heads.rotations.index_select(0, sequences.positions)).unbind(1)


def turned(qkv: Tensor, rotations: Tensor) -> Tensor:
    """By each token's row of the table. Channels that are half a head apart turn together."""
    cos, sin = rotations[:, :, None, None].unbind(1)
    x, y = qkv[:, :2].chunk(2, -1)
    pairs = torch.cat((x * cos - y * sin, y * cos + x * sin), -1)
    return torch.cat((pairs.to(qkv.dtype), qkv[:, 2:]), 1)


def floored(logits: Tensor) -> Tensor:
    """A copy in at least fp32, without -inf."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).clamp(min=FLOOR)


def _whole(scores: Scores, classes: int) -> Tensor:
    logits = scores.logits[:, :classes]
    return floored(logits if scores.bias is None else logits + scores.bias)


@contextmanager
def _own_random_numbers(heads: Heads, device: torch.device) -> Iterator[None]:
    """The ranks that split some heads share a seed, so a GPU would draw the same masks for all."""
    index, count = heads.part
    if count == 1 or not heads.dropout or device.type == "cpu":
        yield
        return
    seed = int(torch.randint(1 << 62, ())) + index
    with torch.random.fork_rng([device], device_type=device.type):
        torch.manual_seed(seed)
        yield

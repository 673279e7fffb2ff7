"""An encoder layer: attention, between two stretches of work that is the same for every token."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from codistill.models.attention import SelfAttention
from codistill.models.batch import Batch
from codistill.ops.cpu import kernels


class Layer(nn.Module):
    """Unless the whole model is captured, only the two stretches are compiled.

    They know nothing of sequences, so the count of tokens is their one changing size, and all the
    layers share the same kernels.

    A layer can be split from outside, by heads and by feed-forward columns. For that, each of its
    halves begins by calling an identity (`attention.input`, `mlp_input`) and ends by calling a
    linear module (`attention.out`, `down`). Between those, its sizes come from its weights and
    from `attention.heads`, never from the config.
    """

    attention: SelfAttention
    compiled = False

    def forward(self, x: Tensor, batch: Batch, keep: Tensor | None, *extra: Tensor) -> Tensor:
        """`x` is `[tokens, width]`. With `keep`, return only those rows."""
        if kernels.suit(x):
            context = self.attention.by_cpu_kernel(self.attention_input(x), batch, keep, *extra)
        else:
            context = self.attention(self._run(type(self).before_attention, x, *extra), batch)
            context = context if keep is None else context.index_select(0, keep)
        x = x if keep is None else x.index_select(0, keep)
        return self._run(type(self).after_attention, x, context)

    def attention_input(self, x: Tensor) -> Tensor:
        return x

    def before_attention(self, x: Tensor, *extra: Tensor) -> Tensor:
        """The queries, keys and values. Each of `extra` has a row for every token."""
        return self.attention.project(self.attention_input(x), *extra)

    def after_attention(self, x: Tensor, context: Tensor) -> Tensor:
        raise NotImplementedError

    def _run(self, stretch: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        # torch would compile once more for a single row.
        if self.compiled and len(tensors[0]) > 1 and not torch.compiler.is_compiling():
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            stretch = _compiled(stretch)
        return stretch(self, *tensors)


@cache
def _compiled(stretch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Under DDP, Dynamo would cut a wide layer into a graph for each bucket of gradients.
    torch._dynamo.config.optimize_ddp = False
    return torch.compile(stretch, dynamic=False)

"""Averaging the gradients of a team's whole weights, as far as it can during the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from codistill.ops.replay import uncaptured
from codistill.optim.parameters import Parameters

BUCKET_ELEMENTS = 1 << 24


class GradientReducer:
    """The layers' matrices go in buckets, each as soon as the pass has left its lowest layer.

    Unlike DDP's, these points are known from the start. So a graph can end at each, and sums are
    taken in the same order in every job.
    """

    def __init__(self, parameters: Parameters, layers: nn.ModuleList, group: ProcessGroup) -> None:
        self.group, self._works = group, list[Any]()
        self._buckets: dict[nn.Module, list[Tensor]] = {}
        whole = {
            w for stack in parameters.stacks if stack.values is not None for w in stack.weights
        }
        rest, bucket = set(whole), set[Tensor]()
        for layer in reversed(layers):
            bucket |= {
                weight for weight in whole.intersection(layer.parameters()) if weight.ndim > 1
            }
            if sum(weight.numel() for weight in bucket) >= BUCKET_ELEMENTS:
                self._buckets[layer] = parameters.gradients_of(bucket)
                rest, bucket = rest - bucket, set()
        self._rest = parameters.gradients_of(rest) if self._buckets else [parameters.gradients]

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around the forward pass of a step's last micro-batch."""

        def watch(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            start = partial(self._start, self._buckets[layer])
            inputs[0].register_hook(lambda _: uncaptured(start))

        hooks = [layer.register_forward_pre_hook(watch) for layer in self._buckets]
        yield
        for hook in hooks:
            hook.remove()

    def finish(self) -> None:
        self._start(self._rest)
        while self._works:
            self._works.pop(0).wait()

    def _start(self, gradients: list[Tensor]) -> None:
        for each in (each.div_(self.group.size()) for each in gradients if each.numel()):
            self._works.append(dist.all_reduce(each, group=self.group, async_op=True))

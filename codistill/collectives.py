"""One collective over many tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor],
    call: Callable[..., Any],
    extra_args: Sequence[Any] | None = None,
    **kwargs: Any,
) -> None:
    """Run an in-place collective on `tensors`, once for each dtype and device among them.

    The arguments are those of the function that apex removed, with keywords added:

        flat_dist_call(weights, dist.broadcast, (teams.leader, teams.dp_group))
        flat_dist_call(gradients, dist.all_reduce, group=teams.dp_group)

    Unlike apex's, it divides by nothing: an all-reduce gives the sum. Every rank of the group
    must pass tensors of the same shapes and dtypes, in the same order.
    """
    buckets: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        buckets[tensor.dtype, tensor.device].append(tensor)
    for bucket in buckets.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        if flat.numel() == 0:
            continue
        work = call(flat, *(extra_args or ()), **kwargs)
        if hasattr(work, "wait"):  # With async_op=True the result is not there yet.
            work.wait()
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))

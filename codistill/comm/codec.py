"""A model's weights as one run of bytes.

Matrices take the chosen format. Vectors and counters are tiny and sensitive, so they stay exact.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from codistill.comm.formats import WeightFormat
from codistill.distributed.dtensor import fill, is_sharded, whole
from codistill.ops.transfer import send, to_host

_WIDTHS = {"fp32": 4, "bf16": 2, "int8": 1}


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    # Through `.data`, a swap between forward and backward does not look like an in-place edit.
    return {name: t.data for name, t in (*model.named_parameters(), *model.named_buffers())}


def encoded_size(model: nn.Module, format: WeightFormat) -> int:
    pieces = (piece for t in weights_of(model).values() for piece in _pieces(t, format))
    return sum(dtype.itemsize * count for dtype, count in pieces)


def encode(model: nn.Module, format: WeightFormat, device: torch.device | None) -> Tensor | None:
    """Every rank of the team calls this, to join any shards. Those with no `device` get None."""
    tensors = map(whole, weights_of(model).values())
    if device is None:
        for _ in tensors:
            pass
        return None
    # A sharded model may not fit on its device, so it goes to the host a tensor at a time.
    home = next(model.parameters()).device
    place = device if is_sharded(model) else home
    pinned = home.type == "cuda" and place.type == "cpu"
    size = encoded_size(model, format)
    payload = torch.empty(size, dtype=torch.uint8, device=place, pin_memory=pinned)
    start = 0
    for piece in _packed(tensors, format):
        payload[start : start + piece.nbytes] = piece.reshape(-1).view(torch.uint8)
        start += piece.nbytes
    return to_host(payload) if device.type == "cpu" else payload


def decode(
    payload: Tensor | None,
    model: nn.Module,
    format: WeightFormat,
    team: ProcessGroup | None = None,
) -> None:
    """In a `team`, only the first rank has the payload, and passes it on a tensor at a time."""
    start = 0
    for tensor in weights_of(model).values():
        pieces = []
        for dtype, count in _pieces(tensor, format):
            end = start + dtype.itemsize * count
            piece = torch.empty(end - start, dtype=torch.uint8, device=tensor.device)  # Aligned.
            if payload is not None:
                piece.copy_(send(payload[start:end], tensor.device))
            if team:
                dist.broadcast(piece, group=team, group_src=0)
            pieces.append(piece.view(dtype))
            start = end
        values, *scales = pieces
        if scales:
            values = values.view(len(tensor), -1) * scales[0][:, None]
        fill(tensor, values.view(tensor.shape))


def _format_of(tensor: Tensor, format: WeightFormat) -> WeightFormat | None:
    matrix = tensor.ndim > 1 and tensor.is_floating_point() and tensor.numel() > 0
    return format if matrix and format != "fp32" and tensor.itemsize > _WIDTHS[format] else None


def _pieces(tensor: Tensor, format: WeightFormat) -> list[tuple[torch.dtype, int]]:
    match _format_of(tensor, format):
        case "int8":
            return [(torch.int8, tensor.numel()), (torch.float32, len(tensor))]
        case "bf16":
            return [(torch.bfloat16, tensor.numel())]
    return [(tensor.dtype, tensor.numel())]


def _packed(tensors: Iterable[Tensor], format: WeightFormat) -> Iterator[Tensor]:
    for tensor in tensors:
        match _format_of(tensor, format):
            case "int8":  # Each row has its own scale.
                rows = tensor.flatten(1).float()
                scales = rows.abs().amax(1, keepdim=True).div_(127).clamp_(min=1e-30)
                yield (rows / scales).round_().to(torch.int8)
                yield scales
            case "bf16":
                yield tensor.bfloat16()
            case _:
                yield tensor

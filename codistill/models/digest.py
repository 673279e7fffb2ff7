"""The one way in which weights are hashed. Stored runs and caches hold its results."""

import hashlib
from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor


def digest(parts: Iterable[Tensor | str]) -> str:
    """The SHA-256 of the tensors' bytes and of any texts between them, taken one at a time."""
    result = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            result.update(part.encode())
        else:
            result.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return result.hexdigest()


def fingerprint(weights: Iterable[tuple[str, Tensor]], about: str = "") -> str:
    """It is the same for the same weights, whatever files they came from. The names come sorted."""
    parts = (part for name, weight in weights for part in (name, weight.float()))
    return digest(chain([about], parts))[:16]

"""Kernels. `reference.Ops` says what each computes, and its subclasses make some of them faster."""

from functools import cache

import torch
from torch import Tensor

from codistill.ops.cpu import kernels
from codistill.ops.cpu.ops import CpuOps, FusedCpuOps
from codistill.ops.cuda.ops import CudaOps
from codistill.ops.reference import Ops

_REFERENCE = Ops()
_chosen: dict[str, Ops] = {}


def ops_for(x: Tensor) -> Ops:
    """The kernels of this process for values like `x`. Only the reference computes in fp64."""
    if x.dtype == torch.float64:
        return _REFERENCE
    if x.device.type not in _chosen:
        choose_ops(x.device, best_ops(x.device))
    return _chosen[x.device.type]


def choose_ops(device: torch.device, ops: Ops) -> None:
    _chosen[device.type] = ops


@cache
def best_ops(device: torch.device) -> Ops:
    """Of those that a short command can afford. A training job may choose others for a GPU."""
    if device.type == "cpu":
        return FusedCpuOps() if kernels.library() else CpuOps()
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return CudaOps()
    return _REFERENCE

"""Settings of the process and of torch that make a step faster, or repeatable."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from codistill.errors import InputError
from codistill.host import limit_kernel_caches, reuse_freed_memory
from codistill.training.options import TrainOptions

# A rank's operations in a phase: two minutes of an H100, which repay the compiler's half minute.
_WORTH_COMPILING = 5e16


def tune(options: TrainOptions, device: torch.device) -> None:
    """Call this before the first product."""
    if device.type == "cpu":
        reuse_freed_memory()
        limit_kernel_caches()
        return
    if options.tf32:
        torch.set_float32_matmul_precision("high")
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def should_compile(options: TrainOptions, device: torch.device, operations: float) -> bool:
    """Unasked, only a long run on a GPU compiles. A CPU gains too little."""
    if options.compile is None:
        pays = device.type == "cuda" and operations >= _WORTH_COMPILING
        return pays and not options.deterministic and not _missing_for_compiling(device)
    if options.compile and (missing := _missing_for_compiling(device)):
        raise InputError(f"--compile needs {missing}; install that, or leave the flag out")
    return options.compile


def _missing_for_compiling(device: torch.device) -> str | None:
    variable, usual = ("CXX", "g++") if device.type == "cpu" else ("CC", "gcc")
    if not shutil.which(compiler := os.environ.get(variable, usual)):
        return f"the compiler {compiler} (or another, named by ${variable})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (Python.h)"
    if device.type != "cpu" and not importlib.util.find_spec("triton"):
        return "Triton"
    return None

"""Settings of the process and of torch that make a step faster, or repeatable."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from codistill.distributed.config import RuntimeConfig
from codistill.distributed.host import limit_kernel_caches, reuse_freed_memory
from codistill.errors import InputError


def configure_runtime(config: RuntimeConfig, device: torch.device) -> None:
    """Call this before the first product."""
    if device.type == "cpu":
        reuse_freed_memory()
        limit_kernel_caches()
        return
    if config.tf32:
        torch.set_float32_matmul_precision("high")
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def check_compiler(device: torch.device) -> None:
    """torch itself would find out only in the first step, and say so at great length."""
    variable, usual = ("CXX", "g++") if device.type == "cpu" else ("CC", "gcc")
    compiler = os.environ.get(variable, usual)
    needs = {
        f"the compiler {compiler} (or another, named by ${variable})": shutil.which(compiler),
        "Python's headers (Python.h)": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "Triton": device.type == "cpu" or importlib.util.find_spec("triton"),
    }
    if missing := [need for need, found in needs.items() if not found]:
        raise InputError(f"--compile needs {' and '.join(missing)}; install that, or leave it out")

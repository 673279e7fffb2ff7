"""Settings of the process and of torch that make a step faster, or repeatable."""

import os

import torch

from codistill.distributed.config import RuntimeConfig
from codistill.distributed.host import limit_kernel_caches, reuse_freed_memory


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

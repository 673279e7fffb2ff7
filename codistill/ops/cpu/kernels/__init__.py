"""Fused kernels for CPUs, compiled for this processor when they are first needed.

The sources use no header of torch's, so they build in a few seconds and suit any version of it.
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from codistill.errors import warn_once
from codistill.storage.cache import cache_folder

_SOURCES = Path(__file__).parent
_FLAGS = "-std=c++17 -O3 -march=native -ffp-contract=fast -fno-math-errno -fopenmp -shared -fPIC"
DTYPES = torch.float32, torch.bfloat16
"""What the kernels can read and write. They compute in fp32."""


def readable(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in DTYPES else tensor.float()


def run(
    name: str,
    *arguments: Tensor | ctypes.Structure | int | float | None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Call a kernel's form for `dtype`. Tensors and structures are passed by address."""
    kernels = library()
    assert kernels is not None
    kernels.omp_set_num_threads(torch.get_num_threads())
    kernel = ctypes.CFUNCTYPE(None).in_dll(kernels, f"{name}_{str(dtype).removeprefix('torch.')}")
    kernel(*map(_as_c, arguments))


def address(tensor: Tensor | None) -> int | None:
    assert tensor is None or (tensor.is_cpu and tensor.is_contiguous())
    return None if tensor is None else tensor.data_ptr()


def _as_c(value: Tensor | ctypes.Structure | int | float | None) -> object:
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, int | float):
        return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int64(value)
    return ctypes.c_void_p(address(value))


@cache
def library() -> ctypes.CDLL | None:
    compiler = os.environ.get("CXX") or "g++"
    try:
        return ctypes.CDLL(str(_build([*shlex.split(compiler), *_FLAGS.split()])))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else f"{compiler} failed"
        warn_once(f"the fused CPU kernels could not be built, so the model runs slower: {cause}")
        return None


def _build(command: list[str]) -> Path:
    def compiler(*arguments: Path | str) -> bytes:
        return subprocess.run([*command, *arguments], capture_output=True, check=True).stdout

    # The predefined macros name the compiler and the processor, for nodes that share a cache.
    key = hashlib.sha256(_FLAGS.encode() + compiler("-dM", "-E", "-x", "c++", os.devnull))
    sources = sorted(_SOURCES.glob("*.cpp"))
    for source in *sources, *sorted(_SOURCES.glob("*.h")):
        key.update(source.read_bytes())
    path = cache_folder() / "kernels" / f"{key.hexdigest()[:32]}.so"
    if not _is_whole(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # Ranks may build at once.
            compiler(*sources, "-o", draft := Path(scratch, path.name))
            built = draft.read_bytes()
            draft.write_bytes(built + hashlib.sha256(built).digest())
            draft.replace(path)
    return path


def _is_whole(path: Path) -> bool:
    """A library ends with its own checksum, since loading a damaged one kills the process."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]

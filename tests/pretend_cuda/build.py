"""Compiles the shim, once for each version of its source and of torch."""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).with_name("shim.cpp")
TORCH = Path(torch.__file__).parent


def build_shim(cache):
    """The library's path. Where it cannot be built the test skips, but never on CI's CPU build."""
    if torch.version.cuda or torch.version.hip:
        pytest.skip("the pretend device needs a CPU build of torch, and this is a GPU build")
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(compiler[0]):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"the pretend device needs the C++ compiler {compiler[0]}, or another in $CXX")

    command = [*compiler, "-std=c++20", "-shared", "-fPIC", str(SOURCE), f"-I{TORCH / 'include'}"]
    command += [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    key = repr((SOURCE.read_text(), torch.__version__, torch.version.git_version, command))
    library = cache / f"shim-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        # Workers may build at the same time, so each renames a finished file into place.
        draft = library.with_suffix(f".{os.getpid()}")
        result = subprocess.run([*command, "-o", draft], capture_output=True, text=True)
        if result.returncode:
            pytest.fail(f"{SOURCE.name} did not compile:\n{result.stderr}", pytrace=False)
        draft.replace(library)
    return library

# shellcheck shell=bash
# Sourced by the other scripts: makes the virtual environment, installs into it, and activates it.
#
#   . launch/setup.sh [EXTRA]
#
# VENV moves the environment from .venv, and PYTHON picks the interpreter.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
tested_torch=2.13.0

install_torch() {
    if [[ $(uname) == Linux ]] && ! nvidia-smi -L &>/dev/null && [[ ! -e /dev/kfd ]]; then
        # Without a GPU, spare the gigabytes of CUDA. If pip's own sources lack the CPU build,
        # uv knows where PyTorch publishes it.
        pip install --quiet "torch==$tested_torch+cpu" 2>/dev/null && return
        pip install --quiet uv && uv pip install --torch-backend=cpu "torch==$tested_torch" && return
    fi
    pip install --quiet "torch==$tested_torch"
}

if [[ ! -f $venv/bin/activate ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(
        sys.version_info < (3, 11) and "codistill needs Python 3.11 or later; set PYTHON to one")'
    "${PYTHON:-python3}" -m venv "$venv"
fi
# shellcheck disable=SC1091
. "$venv/bin/activate"

stamp=$venv/.installed-${1:-base}
wanted="$root $(cksum <"$root/pyproject.toml")"
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "installing into $venv"
    pip show --quiet torch 2>/dev/null || install_torch
    pip install --quiet --editable "$root${1:+[$1]}"
    echo "$wanted" >"$stamp"
fi

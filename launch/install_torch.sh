#!/usr/bin/env bash
# Install one version of torch into the active environment, in the build that suits this machine.
#
#   launch/install_torch.sh VERSION [flags of pip install]
set -euo pipefail
version=${1:?usage: launch/install_torch.sh VERSION [flags of pip install]}
shift

if [[ $(uname) == Linux ]] && ! nvidia-smi -L &>/dev/null && [[ ! -e /dev/kfd ]]; then
    # Without a GPU, spare the gigabytes of CUDA. If pip's own sources lack the CPU build,
    # uv knows where PyTorch publishes it.
    pip install --quiet "$@" "torch==$version+cpu" 2>/dev/null && exit
    pip install --quiet uv && uv pip install --torch-backend=cpu "$@" "torch==$version" && exit
fi
pip install --quiet "$@" "torch==$version"

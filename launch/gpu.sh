#!/usr/bin/env bash
# Check and time codistill on a GPU within a ten-minute slot, the most telling checks first.
#
#   launch/gpu.sh [flags of benchmarks/throughput.py]
#
# It needs no network if `python` already has torch for CUDA, our dependencies, pytest-xdist,
# hypothesis and transformers. Otherwise it installs them first. Each result goes to OUT (runs/gpu)
# as soon as it is known. BUDGET is the seconds to spend (570), and STAGES picks among those below.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
out=${OUT:-runs/gpu}
mkdir -p "$out"
export PYTHONUNBUFFERED=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
needed="h5py, hypothesis, psutil, safetensors, torch, transformers, xdist, xopen"
# shellcheck source=launch/setup.sh
python -c "import $needed" 2>/dev/null || . launch/setup.sh dev
python -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU")
print(torch.cuda.device_count(), "x", torch.cuda.get_device_name(), "with torch", torch.__version__)
' | tee "$out/summary.txt" || exit

deadline=$((SECONDS + ${BUDGET:-570})) failed=0
stage() { # NAME MOST_SECONDS COMMAND...
    local name=$1 began=$SECONDS left=$((deadline - SECONDS)) result="not run, for lack of time"
    [[ " ${STAGES:-$name} " == *" $name "* ]] || return 0
    if ((left > 10)); then
        timeout --signal INT --kill-after 5 $((left < $2 ? left : $2)) "${@:3}" >"$out/$name.log" 2>&1
        case $? in
        0) result=passed ;;
        124 | 137) result="cut short" && grep -q FAILED "$out/$name.log" && failed=1 ;;
        *) result=FAILED failed=1 ;;
        esac
        tail -n 8 "$out/$name.log"
    fi
    echo "== $name: $result ($((SECONDS - began)) s)" | tee -a "$out/summary.txt"
}
tests=(env OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 python -m pytest -v --tb=short -n $(($(nproc) / 3 + 1)))

stage kernels 180 "${tests[@]}" tests/distributed/test_gpu.py
# A small model waits for launches, and a large one for arithmetic.
flash=$(python -c 'import flash_attn; print("flash")' 2>/dev/null)
stage launches 150 python benchmarks/throughput.py --work modern-small-batch --mode none \
    --contestants captured compiled ours strongest ${flash:+"$flash"} limit "$@"
stage speed 240 python benchmarks/throughput.py --work large-128 --mode none "$@"
stage more-speed 570 python benchmarks/throughput.py "$@"
exit $failed

#!/usr/bin/env bash
# Both phases, from DATA/phase1 and DATA/phase2. Run it again to go on from where it stopped.
#
#   launch/pretrain.sh DATA OUTPUT --recipe RECIPE [flags for both phases]
#
# LAUNCHER starts the ranks, for example "mpiexec -n 16 python". By default codistill starts
# one process for each team on this machine.
set -euo pipefail
data=${1:?usage: launch/pretrain.sh DATA OUTPUT --recipe RECIPE [flags]}
output=${2:?usage: launch/pretrain.sh DATA OUTPUT --recipe RECIPE [flags]}
shift 2
read -rd "" -a launcher <<<"${LAUNCHER:-python}" || true
train=("${launcher[@]}" -m codistill train --output_dir "$output" "$@")

# A shell does not pass signals to its child, and the ranks must hear of one to save.
for signal in TERM INT USR1; do
    # shellcheck disable=SC2064
    trap "stopped=1; kill -${signal/INT/TERM} \$!" "$signal"
done
phase() {
    stopped=
    "${train[@]}" "$@" &
    wait $! || [[ $stopped ]] || exit
    if [[ $stopped ]]; then
        while kill -0 $! 2>/dev/null; do wait $! || true; done
        exit 143
    fi
}
phase --input_file "$data/phase1"
phase --input_file "$data/phase2" --phase2

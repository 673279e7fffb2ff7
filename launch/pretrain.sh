#!/usr/bin/env bash
# Both phases, from DATA/phase1 and DATA/phase2, or else any one command of codistill. Run it again
# to go on from where it stopped.
#
#   launch/pretrain.sh DATA OUTPUT --recipe RECIPE [flags for both phases]
#   launch/pretrain.sh COMMAND [its arguments]
#
# LAUNCHER starts the ranks, for example "mpiexec -n 16 python". By default codistill starts
# one process for each team on this machine. On a stop signal the ranks save, and the status is 143.
set -euo pipefail
: "${2:?give DATA OUTPUT --recipe RECIPE [flags], or a command of codistill and its arguments}"
read -rd "" -a launcher <<<"${LAUNCHER:-python}" || true

# The ranks must hear of a signal to save. Launchers pass on USR1 and then wait, whereas on TERM
# srun kills the ranks at once, and Open MPI after a second. torchrun must be told to pass it on.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
forwarded=USR1 repeat=""
if [[ ${launcher[*]} == *--signals?to?handle* && ${launcher[*]} != *SIGUSR1* ]]; then
    forwarded=TERM
fi
# srun and mpiexec drop a signal that comes before their ranks exist, so they get it again.
# torchrun must not: after a third signal it no longer waits for its ranks.
if [[ ${launcher[*]} =~ srun|mpiexec|mpirun && ! ${launcher[*]} =~ torch(run|\.distributed) ]]; then
    repeat=1
fi

child="" stopped=""
forward() {
    [[ -z $child ]] || kill -"$forwarded" "$child" 2>/dev/null || true
    SECONDS=0
}
trap '[[ $stopped ]] || { stopped=1; forward; }' TERM INT HUP QUIT USR1

run() {
    local status=0
    [[ -z $stopped ]] || exit 143
    set -m # In a process group of its own, the launcher does not hear Ctrl-C itself.
    "${launcher[@]}" -m codistill "$@" </dev/null &
    set +m
    child=$!
    if [[ $stopped ]]; then forward; else wait "$child" || status=$?; fi # A signal ends `wait`.
    while kill -0 "$child" 2>/dev/null; do
        if [[ $repeat ]] && ((SECONDS > 15)); then forward; fi
        sleep 0.2 || true
    done
    child=""
    [[ -z $stopped ]] || exit 143
    return "$status"
}

if [[ -f $(dirname "$0")/../codistill/cli/${1//-/_}.py && ! -d $1/phase1 ]]; then
    run "$@"
else
    train=(train --output_dir "$2" "${@:3}")
    run "${train[@]}" --input_file "$1/phase1"
    run "${train[@]}" --input_file "$1/phase2" --phase2
fi

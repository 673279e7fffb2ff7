#!/usr/bin/env bash
# Both phases under Slurm, with a task for each rank. Submit it from the checkout, with the
# environment active and OUTPUT on a file system that all nodes share:
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00 \
#       launch/slurm.sh DATA OUTPUT --recipe RECIPE [flags]
#
# Two minutes before the time limit the ranks save, and the job puts itself back in the queue.
#SBATCH --job-name=codistill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
export LAUNCHER="srun --kill-on-bad-exit python"

trap 'out_of_time=1; kill -USR1 $!' USR1
trap : TERM # Slurm sends this to the ranks itself. Stay until they have saved.
out_of_time="" status=0
"$SLURM_SUBMIT_DIR/launch/pretrain.sh" "$@" &
while kill -0 $! 2>/dev/null; do wait $! && status=0 || status=$?; done
if [[ $out_of_time ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

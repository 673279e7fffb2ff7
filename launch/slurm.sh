#!/usr/bin/env bash
# Any command of codistill under Slurm, with a task for each rank, or both phases of pretraining.
# Submit it from the checkout, with the environment active and OUTPUT either a URL or a folder that
# all nodes share:
#
#   sbatch --array=0-63 --cpus-per-task=16 launch/slurm.sh prepare TEXT --output_dir OUTPUT [flags]
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00 \
#       launch/slurm.sh train --output_dir OUTPUT [flags]
#   sbatch ... launch/slurm.sh DATA OUTPUT --recipe RECIPE [flags]
#
# Two minutes before the time limit the ranks save, and the job puts itself back in the queue.
# Flags of sbatch override the lines below. A rank needs CPUs for its loader's workers too.
#SBATCH --job-name=codistill
#SBATCH --cpus-per-task=4
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
output=${2:?give a command of codistill and its arguments, or DATA OUTPUT --recipe RECIPE [flags]}
previous=""
for word in "$@"; do
    [[ $previous != --output_dir ]] || output=$word
    [[ $word != --output_dir=* ]] || output=${word#*=}
    previous=$word
done
saved="snapshots/*/snapshot.json"
if [[ $1 == prepare ]]; then
    if ((${SLURM_NTASKS:-1} > 1 || SLURM_JOB_NUM_NODES > 1)); then
        echo "prepare is one task on one node. For more machines, give sbatch --array=0-N." >&2
        exit 2
    fi
    saved=".codistill-tasks/*.*"
    if [[ ${SLURM_ARRAY_TASK_ID:-} ]]; then
        share=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))
        set -- "$@" --num_tasks "$SLURM_ARRAY_TASK_COUNT" --task_id "$share"
    fi
fi
# In Slurm 22.05, srun does not inherit the job's --cpus-per-task.
export LAUNCHER="srun --kill-on-bad-exit --cpus-per-task=${SLURM_CPUS_PER_TASK:-1} python"

child="" stopped="" out_of_time=""
stop() {
    stopped=1
    [[ -z $child ]] || kill -USR1 "$child" 2>/dev/null || true
}
trap stop TERM
trap 'out_of_time=1; stop' USR1

markers=$output/$saved
if [[ $output == *://* ]]; then
    # With no folder in which to meet, the ranks meet on this node, which is rank 0's.
    export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
    export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    snapshots() {
        python -c 'import sys, fsspec; system, path = fsspec.url_to_fs(sys.argv[1])
print(system.glob(path))' "$markers" 2>/dev/null || echo "[]"
    }
else
    snapshots() { compgen -G "$markers" | sort || true; }
fi
before=$(snapshots) status=0
"$SLURM_SUBMIT_DIR/launch/pretrain.sh" "$@" &
child=$!
[[ -z $stopped ]] || stop
wait "$child" || status=$?
while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done # A signal ends `wait`.

# scontrol would revive a job that was cancelled while it saved, so the job's state decides.
job=$(scontrol show job "$SLURM_JOB_ID") || true
if [[ $job == *JobState=RUNNING* && $job == *PreemptTime=[0-9]* ]]; then
    # In a grace time only the ranks are signalled, and Slurm does not requeue a job that ends.
    scontrol requeue "$SLURM_JOB_ID"
elif [[ $out_of_time && $job =~ JobState=RUNNING|Reason=TimeLimit ]]; then
    if [[ $(snapshots) != "$before" ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "The job saved nothing, so it is not requeued. It may need a longer --time." >&2
    fi
fi
[[ -z $stopped ]] || exit 143
exit "$status"

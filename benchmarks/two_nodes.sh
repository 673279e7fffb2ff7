#!/usr/bin/env bash
# Both phases on two nodes, as two torchrun agents in network namespaces joined by a veth pair.
# A rank is killed on the way. The weights must equal those of the same job on one node. It also
# prints the bytes that crossed the link. Needs root, iproute2, and an active environment.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
nodes=("codistill-$$-0" "codistill-$$-1")
cleanup() {
    for node in "${nodes[@]}"; do
        ip netns pids "$node" | xargs -r kill -KILL
        ip netns delete "$node"
    done
    rm -rf "$work"
}
trap cleanup EXIT

for node in "${nodes[@]}"; do ip netns add "$node"; done
ip link add link0 netns "${nodes[0]}" type veth peer name link0 netns "${nodes[1]}"
for n in 0 1; do
    ip -n "${nodes[n]}" address add "10.77.0.$((n + 1))/24" dev link0
    ip -n "${nodes[n]}" link set link0 up
    ip -n "${nodes[n]}" link set lo up
done

codistill sample-text "$work/text.txt"
LENGTH1=32 LENGTH2=64 "$root/data/both_phases.sh" "$work/data" "$work/text.txt" --recipe quickstart
flags=(--recipe quickstart --max_steps 40 --burnin_steps 10 --distillation_steps 10
    --num_steps_per_checkpoint 10 --log_freq 20 --timeout 120)
export OMP_NUM_THREADS=1

agents=()
for n in 0 1; do
    NODES=2 NODE_RANK=$n MASTER_ADDR=10.77.0.1 RANKS_PER_NODE=2 \
        ip netns exec "${nodes[n]}" "$root/launch/multinode.sh" "$work/data" "$work/two" "${flags[@]}" &
    agents+=($!)
done
until [[ -f $work/two/snapshots/step-00000020/snapshot.json ]]; do
    kill -0 "${agents[@]}"
    sleep 0.1
done
echo "== Killing a rank on node 1"
kill -KILL "$(pgrep -P "$(pgrep -P "${agents[1]}")" | tail -n 1)"
for agent in "${agents[@]}"; do wait "$agent"; done

"$root/launch/pretrain.sh" "$work/data" "$work/one" "${flags[@]}" --num_ranks 4 >/dev/null
for team in 0 1; do
    cmp "$work"/{one,two}/snapshots/step-00000080/team.$team.model.safetensors
done
echo "== Two nodes, restarted once, give the same weights as one"
echo "node 1 sent $(ip netns exec "${nodes[1]}" cat /sys/class/net/link0/statistics/tx_bytes) bytes;" \
    "team 1 logged $(grep -o '"cross_team_bytes": [0-9]*' "$work/two/metrics.1.jsonl" | tail -n 1)"

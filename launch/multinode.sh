#!/usr/bin/env bash
# Training under torchrun on several nodes. Run it on every node, each with its own NODE_RANK.
#
#   NODES=4 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh DATA OUTPUT --recipe RECIPE [flags]
#   NODES=4 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh train --output_dir OUTPUT [flags]
#
# MASTER_ADDR is node 0, and OUTPUT is a URL or a folder that all nodes share. Consecutive nodes
# form a team. RANKS_PER_NODE defaults to one for each GPU (else each core), MASTER_PORT to 29500,
# and RESTARTS to 3.
set -euo pipefail
export LAUNCHER="torchrun
    --nnodes=${NODES:?set NODES to the number of nodes}
    --node-rank=${NODE_RANK:?set NODE_RANK to the number of this node, from 0}
    --master-addr=${MASTER_ADDR:?set MASTER_ADDR to node 0} --master-port=${MASTER_PORT:-29500}
    --nproc-per-node=${RANKS_PER_NODE:-auto} --max-restarts=${RESTARTS:-3}
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
exec "$(dirname "$0")/pretrain.sh" "$@"

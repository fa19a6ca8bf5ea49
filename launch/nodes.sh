#!/usr/bin/env bash
# Train on several nodes. On each of them: launch/nodes.sh NODES HOST[:PORT] CONFIG [KEY=VALUE...]
# HOST is one of the nodes, which all can reach. RANKS sets the processes on each; on a CPU it must be given.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}  # seconds for the last save
# If torchrun handled SIGHUP, as it does by default, nohup would not protect the run.
exec torchrun --nnodes "${1:?the number of nodes}" --nproc-per-node "${RANKS:-gpu}" \
  --max-restarts "${RESTARTS:-0}" --signals-to-handle SIGTERM,SIGINT,SIGQUIT,SIGUSR1 \
  --rdzv-backend c10d --rdzv-conf read_timeout=600 --rdzv-endpoint "${2:?the host of one node}" -m llm train "${@:3}"

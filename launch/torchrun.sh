#!/usr/bin/env bash
# Train on every GPU of this node: launch/torchrun.sh CONFIG [KEY=VALUE...]
# RANKS sets another number of processes; on a CPU it must be given.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}  # seconds for the last save
exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" --max-restarts "${RESTARTS:-0}" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 -m llm train "$@"

#!/usr/bin/env bash
# Train on every GPU of this node: launch/torchrun.sh CONFIG [KEY=VALUE...]
# RANKS sets another number of processes; on a CPU it must be given.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}  # seconds for the last save
# If torchrun handled SIGHUP, as it does by default, nohup would not protect the run.
exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" --max-restarts "${RESTARTS:-0}" \
  --signals-to-handle SIGTERM,SIGINT,SIGQUIT,SIGUSR1 -m llm train "$@"

#!/usr/bin/env bash
# Train on every GPU of this node: launch/torchrun.sh CONFIG [KEY=VALUE...]
# RANKS sets another number of processes; on a CPU it must be given.
exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" -m llm train "$@"

#!/usr/bin/env bash
# Train on RANKS processes of this node: RANKS=8 launch/accelerate.sh CONFIG [KEY=VALUE...]
# accelerate only starts them, also on a CPU. Engine and precision are set in CONFIG.
exec accelerate launch --multi_gpu --num_processes "${RANKS:?the number of processes, from 2}" --num_machines 1 \
  --main_process_port "${PORT:-29500}" --mixed_precision no --dynamo_backend no -m llm train "$@"

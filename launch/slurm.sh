#!/usr/bin/env bash
# sbatch --nodes 4 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh CONFIG [KEY=VALUE...]
# Five minutes before its time is up the job saves and goes back into the queue, to resume by itself.
#SBATCH --job-name llm
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@300
set -u
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}  # seconds for the last save
host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun --kill-on-bad-exit=0 torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS:-gpu}" \
  --max-restarts "${RESTARTS:-0}" \
  --rdzv-backend c10d --rdzv-endpoint "$host:${PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" -m llm train "$@" &
step=$!
trap 'scancel --signal TERM "$SLURM_JOB_ID"; wait "$step"; exec scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$step"

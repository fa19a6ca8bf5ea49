#!/usr/bin/env bash
# sbatch --nodes 4 --gpus-per-node 8 --mem 0 --time 24:00:00 launch/slurm.sh CONFIG [KEY=VALUE...]
# Five minutes before its time is up, or when it is preempted, the job saves and goes back into the queue.
#SBATCH --job-name llm
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@300
set -u -o pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}  # seconds for the last save
job=$SLURM_JOB_ID
# In an array, one task's own id also stands for all the others.
[[ -v SLURM_ARRAY_TASK_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
log=$(mktemp)
trap 'rm "$log"' EXIT
trap '' TERM  # if this script ended, Slurm would not wait for the save
time_is_up=
# It reaches every process of the step, and TERM would end wandb's service before the last steps are sent.
trap 'time_is_up=1; scancel --signal USR1 "$job"' USR1

# The script runs on one of the job's nodes, whose name in Slurm need not be one that the network knows.
{
  srun --kill-on-bad-exit=0 --wait 0 torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS:-gpu}" \
    --max-restarts "${RESTARTS:-0}" --rdzv-backend c10d --rdzv-endpoint "$(uname -n):${PORT:-29400}" \
    --rdzv-id "$SLURM_JOB_ID" --rdzv-conf read_timeout=600 \
    --signals-to-handle SIGTERM,SIGINT,SIGQUIT,SIGUSR1 -m llm train "$@" 2>&1 >&3 | tee "$log" >&2
} 3>&1 &
step=$!
wait "$step" || wait "$step"  # the signal cuts the first one short
status=$?
state=$(scontrol show job "$job")
[[ $status != 0 && $state == *JobState=RUNNING* ]] || exit "$status"  # finished, or cancelled
if [[ $state != *PreemptTime=[0-9]* ]]; then
  [[ $time_is_up ]] || exit "$status"
  if ! grep -q 'Saved .*step-' "$log"; then
    echo "error: The job saved no checkpoint in its time, so it is not requeued. Raise --time." >&2
    exit 2
  fi
fi
scontrol requeue "$job"

#!/usr/bin/env bash
# sbatch examples/slurm.sbatch train.py [its arguments], from a folder that all nodes share. It has not run under Slurm.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm sends this to the agents before the time limit. It may come a minute earlier than asked.
#SBATCH --signal=USR1@330
set -uo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# A preemption sends SIGTERM, and Slurm requeues by itself. This shell must live until the agents have saved.
trap : TERM

# A requeued job keeps its id, so it finds its run directory again. --wait=0 lets the other nodes save when one ends.
srun --kill-on-bad-exit=0 --wait=0 safelaunch \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$head:29400" --rdzv-id="$SLURM_JOB_ID" --rdzv-conf=join_timeout=120 \
  --run-dir="$SLURM_SUBMIT_DIR/runs/$SLURM_JOB_ID" --signals-to-handle=SIGUSR1 --shutdown-timeout=300 \
  "$@"
status=$?

# srun gives the highest status: 138 after SIGUSR1, 75 or 137 when a node could not go on.
case $status in
  70 | 75 | 137 | 138) [ "${SLURM_RESTART_COUNT:-0}" -ge 50 ] || scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit "$status"

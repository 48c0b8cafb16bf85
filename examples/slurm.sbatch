#!/usr/bin/env bash
# sbatch examples/slurm.sbatch train.py [its arguments], from a folder that all nodes share. It has not run under Slurm.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# --exclusive does not grant the node's memory. --mem=0 does.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm sends this to the agents before the time limit. It may come a minute earlier than asked.
#SBATCH --signal=USR1@330
set -uo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
restarts=${SLURM_RESTART_COUNT:-0}
run=$SLURM_SUBMIT_DIR/runs/$SLURM_JOB_ID # a requeued job keeps its id, so it finds its run directory again
statuses=$run.statuses/$restarts
mkdir -p "$statuses" || exit 2
trap : TERM # this shell must live until the agents have saved

# srun exits with 1 after any out-of-memory kill, even one that was mended hours ago. So each task notes its own status.
# shellcheck disable=SC2016
task='
  file=$1/$SLURM_PROCID; shift
  "$@" &
  agent=$!
  trap "signalled=1; kill -USR1 $agent 2> /dev/null" USR1
  trap "signalled=1; kill -TERM $agent 2> /dev/null" TERM INT HUP QUIT
  while signalled=; wait "$agent"; status=$?; [ -n "$signalled" ]; do :; done
  echo "$status" > "$file"
  exit "$status"
'
# --wait=0 lets the other nodes save when one ends.
srun --kill-on-bad-exit=0 --wait=0 bash -c "$task" task "$statuses" safelaunch \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$head:29400" --rdzv-id="$SLURM_JOB_ID" --rdzv-conf=join_timeout=120 \
  --run-dir="$run" --signals-to-handle=SIGUSR1 --shutdown-timeout=300 \
  "$@"
step=$?

# A node that is lost notes nothing.
seen=$(for ((n = 0; n < SLURM_JOB_NUM_NODES; n++)); do grep -s . "$statuses/$n" || echo 75; done)
grep -qs . "$statuses"/* || seen=$step # no task has started, or none could write
finals="0 1 2 126 127" # any one node speaks for the job. The last two: safelaunch is not installed
# A bad flag gives 2 on all nodes. Beside a 75 it is from one that has waited in vain for a sick head node.
if grep -qsx 75 "$statuses"/*; then finals="0 1 126 127"; fi
for final in $finals; do
  if grep -qx "$final" <<< "$seen"; then exit "$final"; fi
done

ask() { # a busy controller fails a request
  for pause in 1 2 4 8 0; do
    scontrol "$@" && return
    sleep "$pause"
  done
  return 1
}

# scancel and a preemption both send SIGTERM, but a job that is cancelled is no longer RUNNING.
job=$(ask show job "$SLURM_JOB_ID")
if [[ $job == *" JobState="* && $job != *" JobState=RUNNING "* ]]; then
  echo "Not requeued, since Slurm is ending the job." >&2
elif ((restarts >= 50)); then
  echo "Not requeued again, after $restarts times." >&2
else
  ask requeue "$SLURM_JOB_ID" || echo "Not requeued, since scontrol fails." >&2
fi
exit "$(sort -n <<< "$seen" | tail -n 1)"

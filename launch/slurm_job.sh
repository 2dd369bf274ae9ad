#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm_job.sh MAX_REQUEUES MAX_RESTARTS COMMAND...
# It has no trap for SIGTERM, so that scancel ends it before it can requeue the job.
set -euo pipefail

max_requeues=$1
max_restarts=$2
shift 2

for ((restarts = 0; ; restarts++)); do
  status=0
  "$@" || status=$?
  ((status == 69 && restarts < max_restarts)) || break
  # At once, since the time limit's signal is sent only once, and would be lost in a pause.
  echo "The network or the storage failed; starting again." >&2
done
# 143 is a process that the signal reached before Python had started.
if ((status == 75 || status == 143)); then
  if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "Stopped with a checkpoint; going back into the queue." >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Stopped with a checkpoint after $max_requeues requeues; submit again to continue." >&2
  fi
fi
exit "$status"

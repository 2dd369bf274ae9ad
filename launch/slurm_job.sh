#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm_job.sh MAX_REQUEUES COMMAND...
# It has no trap for SIGTERM, so that scancel ends it before it can requeue the job.
set -euo pipefail

max_requeues=$1
shift

status=0
"$@" || status=$?
if ((status == 75)); then
  if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "Stopped with a checkpoint; going back into the queue." >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Stopped with a checkpoint after $max_requeues requeues; submit again to continue." >&2
  fi
fi
exit "$status"

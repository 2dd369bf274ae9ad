#!/usr/bin/env bash
# The half of tpu_pod.sh that runs on a worker: install | start ATTEMPT ARG... | follow | outcome |
# stop. gcloud repeats a command when its connection drops, so each is safe to run twice.
set -euo pipefail
cd ~/bier

# A running trainer holds the lock, which unlike a process id cannot outlive a reboot.
idle_within() {
  flock --shared --wait "$1" lock true
}

install_trainer() {
  if ! idle_within 0; then
    echo "$HOSTNAME is already training. Use the 'logs' or 'stop' command." >&2
    exit 2
  fi
  # uv brings a newer Python than the image's. Its status 2 must not pass for a user's mistake.
  [[ -x uv/bin/uv ]] || python3 -m pip install --quiet --target=uv uv || exit 1
  uv/bin/uv venv --quiet --python=3.12 --allow-existing venv || exit 1
  uv/bin/uv pip install --quiet --python=venv/bin/python --reinstall-package=bier_jax \
    './source[gcs]' 'jax[tpu]' || exit 1
}

start_trainer() {
  local attempt=attempts/$1
  shift
  [[ ! -d $attempt ]] || return 0
  mkdir -p "$attempt"
  ln -sfn "$attempt" current
  exec 8>"$attempt/log" 9>lock
  flock 9
  (
    trap '' HUP # Training outlives the connection.
    venv/bin/python -u -m bier_jax.main train "$@" --distributed 9>&- &
    echo $! >"$attempt/pid"
    status=0
    wait $! || status=$?
    echo "$status" >"$attempt/status"
  ) </dev/null >&8 2>&1 &
}

follow_log() {
  flock --shared lock true &
  tail --lines=+1 --follow --sleep-interval=0.1 --pid=$! current/log
}

print_outcome() {
  local outcome=lost
  # The others outlive a failed host by up to a minute.
  if ! idle_within 90; then
    outcome=running
  elif [[ -f current/status ]]; then
    outcome=$(<current/status)
  fi
  [[ $outcome == 0 || ! -f current/stop_requested ]] || outcome=stopped
  case $outcome in
    0 | 75 | running | stopped) ;;
    *) tail --lines=5 current/log | sed "s/^/$HOSTNAME: /" >&2 ;;
  esac
  echo "outcome=$outcome"
}

stop_trainer() {
  ! idle_within 0 || return 0
  touch current/stop_requested
  kill -TERM "$(<current/pid)" || true # It may have just followed another host out.
  idle_within 300 || kill -KILL "$(<current/pid)"
  idle_within 60
}

case $1 in
  install) install_trainer ;;
  start) start_trainer "${@:2}" ;;
  follow) follow_log ;;
  outcome) print_outcome ;;
  stop) stop_trainer ;;
  *) echo "Unknown command '$1'." >&2 && exit 2 ;;
esac

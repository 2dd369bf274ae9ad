#!/usr/bin/env bash
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

usage() {
  cat <<'END'
Usage: local.sh [OPTION...] -- --config=FILE --workdir=DIR [--config.KEY=VALUE...]

Trains with several JAX processes on this machine, joined over 127.0.0.1.

  --processes=N    Number of processes (default 2).
  --cpu-devices=N  Simulate N CPU devices in each process. Without it, process I takes GPU I.
  --port=N         The coordinator's port (default: a free one).
  --dry-run        Print the commands and start nothing.
  --help           Show this text.

$PYTHON names the interpreter (default python3). Ctrl-C or SIGTERM saves a checkpoint and stops.
Exit status: 0 finished, 2 a mistake in the command, 69 a network or storage fault, 75 stopped
with a checkpoint, or else that of the first process seen to fail.
END
}

# This is `python -m bier_jax.main`, but for Gloo, which carries the CPU collectives: it listens
# on the address of the machine's host name, and JAX has no setting to choose another.
main_on_loopback='import functools, runpy; from jaxlib import _jax; '
main_on_loopback+='_jax.make_gloo_tcp_collectives = '
main_on_loopback+='functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1"); '
main_on_loopback+='runpy.run_module("bier_jax.main", run_name="__main__", alter_sys=True)'

python=${PYTHON:-python3}
processes=2
cpu_devices=
port=
running=() # Process ids, by process number.

free_port() {
  "$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

start_process() {
  local number=$1 command=(env "JAX_LOCAL_DEVICE_IDS=$1")
  shift
  [[ -z $cpu_devices ]] || command=(env JAX_PLATFORMS=cpu "JAX_NUM_CPU_DEVICES=$cpu_devices")
  command+=("$python" -c "$main_on_loopback" train "$@")
  command+=("--coordinator=127.0.0.1:$port" "--processes=$processes" "--process-id=$number")
  if $dry_run; then
    quote "${command[@]}"
  else
    "${command[@]}" &
    running[number]=$!
  fi
}

stop_all() {
  ((${#running[@]} == 0)) || kill -TERM "${running[@]}" 2>/dev/null || true
}

# Polls, because bash 3.2 cannot wait for whichever process ends first.
wait_for_all() {
  local number status verdict=0
  while ((${#running[@]})); do
    sleep 0.1 || true # Ctrl-C ends the sleep too.
    for number in "${!running[@]}"; do
      ! kill -0 "${running[number]}" 2>/dev/null || continue
      status=0
      wait "${running[number]}" || status=$?
      unset "running[$number]"
      ((status == 0 || status == 75)) || say "Process $number ended with status $status."
      if ((verdict == 0 || verdict == 75)); then
        ((status == 0)) || verdict=$status
        # If it failed before joining, the others would wait minutes for it.
        ((status == 0 || status == 75)) || stop_all
      elif ((status == 2)); then
        verdict=2 # The mistake is the cause, even if a crash that it led to was seen first.
      fi
    done
  done
  return "$verdict"
}

refuse_repeats '' "$@"
while (($#)); do
  case $1 in
    --processes=*) processes=${1#*=} && require_count --processes "$processes" 1 ;;
    --cpu-devices=*) cpu_devices=${1#*=} && require_count --cpu-devices "$cpu_devices" 1 ;;
    --port=*) port=${1#*=} && require_count --port "$port" 1 ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    --) shift && break ;;
    *) refuse "Unknown option '$1'. The trainer's options go after '--'; see --help." ;;
  esac
  shift
done
(($#)) || refuse "Give the trainer's options after '--'; see --help."
command -v "$python" >/dev/null || refuse "Cannot find '$python'. Set PYTHON to the interpreter."
[[ -n $port ]] || port=$(free_port)

trap stop_all INT TERM HUP
for ((process = 0; process < processes; process++)); do
  start_process "$process" "$@"
done
wait_for_all

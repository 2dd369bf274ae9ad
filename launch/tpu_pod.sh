#!/usr/bin/env bash
set -euo pipefail
checkout=$(dirname "${BASH_SOURCE[0]}")/..
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$checkout/launch/common.sh"

usage() {
  cat <<'END'
Usage: tpu_pod.sh COMMAND --name=NAME --zone=ZONE [OPTION...] [-- TRAINER_OPTION...]

Trains on a Cloud TPU pod slice. The pod is billed until you delete it.

Commands:
  run      Create, install, train on all workers and show the log; start again after a
           pre-emption or a crash. Needs: -- --config=FILE --workdir=gs://BUCKET/RUN
  create   Request the pod, unless it exists, and wait until it is ready.
  install  Install this checkout on all workers.
  logs     Show one worker's log, and follow it while the trainer runs.
  stop     Save a checkpoint and stop training.
  delete   Delete the pod and its request.

Options:
  --name=NAME         Name of the pod and of its queued resource.
  --zone=ZONE         Its zone.
  --project=PROJECT   Its project (default: gcloud's).
  --accelerator=TYPE  For run and create: v4-32, v5litepod-16, v5p-32, v6e-16 and so on.
  --runtime=VERSION   TPU software version (default: chosen by the accelerator).
  --spot              Ask for cheaper capacity that can be pre-empted.
  --create=OPTION     Pass OPTION to `queued-resources create`, as in --create=--reserved.
                      Repeatable.
  --max-restarts=N    For run: restarts after a crash or a network fault (default 3).
                      Pre-emptions do not count.
  --delete-when-done  For run: delete the pod once training has finished with status 0.
  --worker=N          For logs: which worker (default 0).
  --dry-run           Print the commands and run none.
  --help              Show this text.

Exit status of run: 0 finished, 2 a mistake in the command, 75 ended by `stop`, 1 gave up.
END
}

poll_seconds=30
connection_tries=10

command=
name=
zone=
project=
accelerator=
runtime=
create_options=()
max_restarts=3
delete_when_done=false
log_worker=0
config=
trainer_options=()

give_up() {
  say "$*"
  exit 1
}

tpus() {
  execute gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"} --quiet
}

over_ssh() {
  # Without keep-alives, ssh to a pre-empted worker hangs.
  tpus tpu-vm ssh "$name" "--worker=$1" --ssh-flag=-oServerAliveInterval=30 "--command=$2"
}

on_workers() {
  over_ssh "$1" "$(quote bash bier/source/launch/tpu_worker.sh "${@:2}")"
}

# Sets $state. Unlike `describe`, `list` tells a missing pod from a failed request.
read_state() {
  local try pods
  for ((try = 0; try < connection_tries; try++)); do
    if pods=$(tpus queued-resources list '--format=value(name.basename(),state.state)'); then
      state=$(awk -v name="$name" '$1 == name { print $2 }' <<<"$pods")
      state=${state:-MISSING}
      return
    fi
    sleep "$poll_seconds"
  done
  give_up "Cannot list the pods in $zone."
}

request_pod() {
  tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$accelerator" \
    "--runtime-version=$runtime" ${create_options[@]+"${create_options[@]}"}
}

delete_pod() {
  tpus queued-resources delete "$name" --force
}

create_pod() {
  local requested=false reported=
  if $dry_run; then
    request_pod
    return
  fi
  while true; do
    read_state
    [[ $state == "$reported" ]] || say "$name is $state."
    reported=$state
    case $state in
      ACTIVE) return ;;
      MISSING)
        ! $requested || give_up "$name was deleted while waiting for it."
        request_pod
        requested=true
        ;;
      SUSPENDED) # A pre-empted pod cannot be restarted, only replaced.
        delete_pod
        requested=false
        ;;
      FAILED)
        tpus queued-resources describe "$name" '--format=yaml(state)' >&2
        give_up "The request failed. Use the 'delete' command before trying again."
        ;;
      *) sleep "$poll_seconds" ;;
    esac
  done
}

# Packs once, so that edits made during a run do not slip in at a restart.
pack_checkout() {
  staging=$(mktemp -d)
  trap 'rm -rf "$staging"' EXIT
  uploads=("$staging/bier_source.tar.gz")
  COPYFILE_DISABLE=1 execute tar -czf "${uploads[0]}" --exclude=__pycache__ -C "$checkout" \
    setup.cfg pyproject.toml README.md LICENSE bier_jax configs launch/tpu_worker.sh
  if [[ -n $config ]]; then
    uploads+=("$staging/bier_config.py")
    execute cp -- "$config" "${uploads[1]}"
  fi
}

install_checkout() {
  local unpack='rm -rf bier/source && mkdir -p bier/source'
  unpack+=' && tar -xzf bier_source.tar.gz -C bier/source'
  tpus tpu-vm scp "${uploads[@]}" "$name:" --worker=all &&
    over_ssh all "$unpack" &&
    on_workers all install
}

# Follows the log until training ends or the pod is out of reach, and sets $outcome.
watch_training() {
  local reports failed_tries=0
  while ((failed_tries < connection_tries)); do
    on_workers 0 follow || true # Only the workers can say whether the trainer or the link ended.
    if reports=$(on_workers all outcome); then
      failed_tries=0
      outcome=$(awk -F= '
        $1 == "outcome" { workers++; seen[$2]++ }
        END {
          if (seen["stopped"]) print "stopped"
          else if (seen[2]) print "mistake"
          else if (!workers || seen[0] + seen[75] + seen["running"] < workers) print "crashed"
          else if (seen["running"]) print "running"
          else if (seen[75]) print "interrupted"
          else print "finished"
        }' <<<"$reports")
      [[ $outcome == running ]] || return 0
    else
      read_state
      outcome=crashed
      [[ $state == ACTIVE ]] || return 0
      failed_tries=$((failed_tries + 1))
      sleep "$poll_seconds"
    fi
  done
  give_up "Cannot reach the workers. They may still be training: try the 'logs' command."
}

attempt_training() {
  local attempt status=0
  attempt=$(date -u +%Y%m%dT%H%M%S)-$$-$1
  install_checkout && on_workers all start "$attempt" "${trainer_options[@]}" || status=$?
  if ((status == 2)); then
    exit 2
  elif ((status)); then
    outcome=crashed
  elif $dry_run; then
    on_workers 0 follow
    on_workers all outcome
    outcome=finished
  else
    watch_training
  fi
}

train_until_finished() {
  local attempts crashes=0
  trap 'say "Detached. The pod, and any training on it, goes on: see logs, stop, delete."
    exit 130' INT
  pack_checkout
  for ((attempts = 1; ; attempts++)); do
    create_pod
    attempt_training "$attempts"
    case $outcome in
      finished) return ;;
      stopped) say "Stopped. The same command continues the run." && exit 75 ;;
      mistake)
        on_workers all stop || true
        refuse "The trainer refused the command. The pod is still billed."
        ;;
    esac
    sleep "$poll_seconds" # A pre-emption takes a while to show in the pod's state.
    read_state
    case $state in
      MISSING | DELETING) give_up "$name was deleted." ;;
      ACTIVE)
        on_workers all stop || true # A survivor of the crash would keep its TPU locked.
        [[ $outcome == interrupted ]] || crashes=$((crashes + 1))
        ((crashes <= max_restarts)) || give_up "Failed $crashes times. The pod is still billed."
        ;;
    esac
    say "Training did not finish and $name is $state; starting again."
  done
}

choose_runtime() {
  [[ -n $accelerator ]] || refuse "'$command' needs --accelerator, such as --accelerator=v6e-16."
  [[ -z $runtime ]] || return 0
  case $accelerator in
    v4-*) runtime=tpu-ubuntu2204-base ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    *) refuse "No runtime is known for '$accelerator'. Give one with --runtime." ;;
  esac
}

# gcloud refuses to reach several workers at once unless the agent holds its key.
require_key_in_agent() {
  local key=~/.ssh/google_compute_engine fingerprint
  ! $dry_run || return 0
  [[ -f $key ]] || refuse "gcloud has no SSH key yet. Run: ssh-keygen -t rsa -f $(quote "$key")"
  fingerprint=$(ssh-keygen -lf "$key" | awk '{ print $2 }') || refuse "Cannot read $key."
  [[ $(ssh-add -l 2>/dev/null) == *"$fingerprint"* ]] ||
    refuse "ssh-agent lacks gcloud's key. Start an agent if none runs, then: ssh-add $(quote "$key")"
}

# Checks what it can before a pod is paid for, and points --config at the workers' copy.
read_trainer_options() {
  local workdir='' recipe=''
  while (($#)); do
    case $1 in
      --config | --workdir) set -- "$1=${2:-}" "${@:3}" && continue ;;
      --config=*.py:*) recipe=:${1##*:} && set -- "${1%:*}" "${@:2}" && continue ;;
      --config=*) config=${1#*=} && trainer_options+=("--config=../bier_config.py$recipe") ;;
      --workdir=*) workdir=${1#*=} && trainer_options+=("$1") ;;
      *) trainer_options+=("$1") ;;
    esac
    shift
  done
  [[ -n $config ]] || refuse "'run' needs the trainer's --config=FILE after '--'."
  [[ -f $config ]] || refuse "There is no config file '$config'."
  [[ $workdir == gs://?* || $workdir == /* ]] ||
    refuse "--workdir must outlive the pod: give gs://BUCKET/RUN, or a path that all workers mount."
}

refuse_repeats --create "$@"
while (($#)); do
  case $1 in
    run | create | install | logs | stop | delete)
      [[ -z $command ]] || refuse "Give one command, not '$command' and '$1'."
      command=$1
      ;;
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --accelerator=*) accelerator=${1#*=} ;;
    --runtime=*) runtime=${1#*=} ;;
    --spot) create_options+=(--spot) ;;
    --create=*) create_options+=("${1#*=}") ;;
    --max-restarts=*) max_restarts=${1#*=} && require_count --max-restarts "$max_restarts" 0 ;;
    --delete-when-done) delete_when_done=true ;;
    --worker=*) log_worker=${1#*=} && require_count --worker "$log_worker" 0 ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    --) shift && break ;;
    *) refuse "Unknown argument '$1'. The trainer's options go after '--'; see --help." ;;
  esac
  shift
done
[[ -n $command ]] || refuse "Give a command; see --help."
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || refuse "Give a --name of small letters, digits and hyphens."
[[ -n $zone ]] || refuse "Give the pod's --zone."
[[ $command == run ]] || (($# == 0)) || refuse "Only 'run' takes the trainer's options."
require_program gcloud "Install the Google Cloud CLI."

case $command in
  run)
    choose_runtime
    read_trainer_options "$@"
    require_key_in_agent
    train_until_finished
    if $delete_when_done; then
      delete_pod
    elif ! $dry_run; then
      say "Finished. The pod is billed until you delete it."
    fi
    ;;
  create)
    choose_runtime
    require_key_in_agent
    create_pod
    ;;
  install)
    pack_checkout
    install_checkout
    ;;
  logs) on_workers "$log_worker" follow ;;
  stop) on_workers all stop ;;
  delete) delete_pod ;;
esac

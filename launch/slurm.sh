#!/usr/bin/env bash
set -euo pipefail
launch_folder=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$launch_folder/common.sh"

usage() {
  cat <<'END'
Usage: slurm.sh [OPTION...] -- --config=FILE --workdir=DIR [--config.KEY=VALUE...]

Submits a Slurm job that trains with one process per GPU. Before its time limit the job saves a
checkpoint and goes back into the queue, until the run is finished.

  --nodes=N                 Number of nodes (default 1).
  --gpus-per-node=[TYPE:]N  GPUs, and so processes, on each node (default 1).
  --cpus-per-task=N         CPU cores of each process, for decoding images (default 8).
  --time=LIMIT              Time limit of one turn, in sbatch's format (default 4:00:00).
  --save-seconds=N          Ask for the checkpoint this long before the limit (default 300).
  --max-requeues=N          Go back into the queue at most N times (default 50).
  --max-restarts=N          Restarts in each turn after a network or storage fault (default 3).
  --sbatch=OPTION           Pass OPTION to sbatch, as in --sbatch=--partition=gpu. Repeatable.
  --dry-run                 Print the command and submit nothing.
  --help                    Show this text.

$PYTHON names the interpreter (default python3). It, the current folder, the config, the data and
the work folder must be at the same paths on every node.
END
}

nodes=1
gpus=1
cpus=8
time_limit=4:00:00
save_seconds=300
max_requeues=50
max_restarts=3
sbatch_options=(--job-name=bier)

refuse_repeats --sbatch "$@"
while (($#)); do
  case $1 in
    --nodes=*) nodes=${1#*=} && require_count --nodes "$nodes" 1 ;;
    --gpus-per-node=*) gpus=${1#*=} && require_count --gpus-per-node "${gpus##*:}" 1 ;;
    --cpus-per-task=*) cpus=${1#*=} && require_count --cpus-per-task "$cpus" 1 ;;
    --time=*) time_limit=${1#*=} ;;
    --save-seconds=*) save_seconds=${1#*=} && require_count --save-seconds "$save_seconds" 1 ;;
    --max-requeues=*) max_requeues=${1#*=} && require_count --max-requeues "$max_requeues" 0 ;;
    --max-restarts=*) max_restarts=${1#*=} && require_count --max-restarts "$max_restarts" 0 ;;
    --sbatch=-*) sbatch_options+=("${1#*=}") ;;
    --sbatch=*) refuse "--sbatch takes one whole option, as in --sbatch=--partition=gpu." ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    --) shift && break ;;
    *) refuse "Unknown option '$1'. The trainer's options go after '--'; see --help." ;;
  esac
  shift
done
(($#)) || refuse "Give the trainer's options after '--'; see --help."
require_program sbatch "Run this on a login node of the cluster."

# JAX picks a process's GPU by SLURM_LOCALID, so each must see all the GPUs of its node: no
# --gpus-per-task. Without "B:", the signal goes to the trainers and not to the batch script.
allocation=("--nodes=$nodes" "--gpus-per-node=$gpus" "--ntasks-per-node=${gpus##*:}")
allocation+=("--cpus-per-task=$cpus" "--time=$time_limit")
requeueing=("--signal=TERM@$save_seconds" --requeue --open-mode=append)
# srun does not inherit --cpus-per-task in every Slurm version. The last two options keep it from
# killing processes that are still saving when the first one exits.
step=(srun "--cpus-per-task=$cpus" --label --kill-on-bad-exit=0 --wait=0)

execute sbatch "${allocation[@]}" "${requeueing[@]}" "${sbatch_options[@]}" \
  "$launch_folder/slurm_job.sh" "$max_requeues" "$max_restarts" \
  "${step[@]}" "${PYTHON:-python3}" -m bier_jax.main train "$@" --distributed

#!/usr/bin/env bash
# Train on NVIDIA GPU hosts under Slurm, with one process per host. Every host must see this checkout.
#
# usage: launch/slurm.sh [--dry-run] ACTION NAME ...
#
#   setup NAME                         build the CUDA environment in this checkout
#   check NAME [CONFIG] [KEY=VALUE]... submit a job that tries the GPUs; logs shows its table
#   launch NAME CONFIG [KEY=VALUE]...  submit the job
#   status NAME                        show the job's state
#   logs NAME                          follow the output of all hosts
#   stop NAME                          save, and end the job
#   resume NAME CONFIG [KEY=VALUE]...  stop, then launch
#   teardown NAME                      the same as stop, which frees the hosts; logs and run folders stay
#
# Settings: GPUS (per host, [TYPE:]COUNT), HOSTS (1), LOGS (runs/slurm), PORT (8482), RESTARTS (3), GRACE (600 seconds),
# and sbatch's own, such as SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

: "${HOSTS:=1}" "${LOGS:=runs/slurm}" "${PORT:=8482}"
user=$(id -un)

need_batch() {
  need GPUS '([-A-Za-z0-9_.]+:)?[1-9][0-9]*' "the GPUs of one host, such as 8 or h100:8"
  need_count HOSTS "the number of hosts"
  need LOGS '[^%\\]+' "a folder with no % or backslash, which sbatch would expand"
  need_count PORT "the coordinator's port"
  ((PORT < 65536 && GRACE < 65536)) || refuse "PORT and GRACE must be below 65536."
}

ask_jobs() { ask '' squeue --user "$user" --name "$name" --noheader --format %i; }

do_setup() {
  need_nothing "$@"
  run "$root/tools/run" --extra cuda true
}

# submit RESTARTS VAULTGEMMA_ARGUMENT...
submit() {
  ask_jobs
  [[ -z $answer ]] || refuse "$name is already job $answer. Use resume, or another name."
  run mkdir -p "$LOGS"
  run sbatch --job-name "$name" --nodes "$HOSTS" --ntasks-per-node 1 --gpus-per-node "$GPUS" --exclusive --mem 0 \
    --requeue --signal "TERM@$GRACE" --export ALL --output "$LOGS/$name.log" --open-mode append \
    "$root/launch/slurm_job.sh" "$root" "$LOGS/$name" "$1" "$PORT" "${@:2}"
}

do_check() {
  need_arguments "$@" && need_batch
  submit 0 check --scratch "$LOGS" "$@"  # The hosts see that folder. A later --scratch wins.
}

do_launch() {
  need_job "$@" && need_batch
  submit "$RESTARTS" train "$@" --stopped-status "$STOPPED"
}

do_status() {
  need_nothing "$@"
  run squeue --user "$user" --name "$name" --states all --long
}

do_logs() {
  need_nothing "$@"
  run tail -n 200 -F "$LOGS/$name.log"
}

do_stop() {
  need_nothing "$@"
  local deadline=$((SECONDS + GRACE)) cancel=(scancel --user "$user" --name "$name")
  # A plain scancel kills after 30 seconds. The loop also catches a job that was just starting or being requeued.
  while
    run "${cancel[@]}" --state PENDING
    run "${cancel[@]}" --state RUNNING --batch --signal USR1 || true  # Fails if the job ends meanwhile.
    ask_jobs
    [[ -n $answer ]]
  do
    if ((SECONDS > deadline)); then
      run "${cancel[@]}"
      say "$name did not save within $GRACE seconds, and was cancelled." && exit 1
    fi
    sleep 2
  done
}

do_resume() {
  need_job "$@" && need_batch
  do_stop
  do_launch "$@"
}

do_teardown() { do_stop "$@"; }

main "$@"

#!/usr/bin/env bash
# The batch script that slurm.sh submits. Slurm runs a copy of it, so it is told where the checkout is.
#
# usage: slurm_job.sh CHECKOUT STATE_PREFIX RESTARTS PORT VAULTGEMMA_ARGUMENT...
set -euo pipefail
stopping=false signalled=false step=''

# `slurm.sh stop` repeats USR1 until the job ends. The trainers get one SIGTERM, as soon as there are any.
# shellcheck disable=SC2329
stop() {
  [[ -n $step ]] || exit 0
  stopping=true
  if ! $signalled && [[ $(squeue --steps --jobs "$SLURM_JOB_ID" --noheader --format %j) == *trainers* ]]; then
    if scancel --signal TERM "$SLURM_JOB_ID"; then signalled=true; fi
  fi
}
trap stop USR1  # TERM is not trapped, so that a cancelled job cannot requeue itself.

root=$1 tally=$2.$SLURM_JOB_ID.failures restarts=$3 port=$4
shift 4
# shellcheck source=launch/statuses.sh
source "$root/launch/statuses.sh"

say() { echo "launch/slurm_job.sh: $*" >&2; }

# A start counts as a failure until it ends in a save: Slurm itself requeues a job whose host died, with no limit.
failures=$(cat "$tally" 2>/dev/null || echo 0)
if ((failures > restarts)); then
  say "giving up after $failures failed starts." && exit "$FAILED"
fi
echo $((failures + 1)) >"$tally"

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=$(sinfo --noheader --Node --nodes "${hosts%%$'\n'*}" --format %o | sed -n 1p)
# Another host looks the name up: on the coordinator's own, it often means 127.0.1.1.
address=$(srun --job-name lookup --nodes 1 --ntasks 1 --nodelist "${hosts##*$'\n'}" getent ahostsv4 "$address" | sed -n '1s/ .*//p')

# Without the first, JAX falls back to the CPU; without the second, it takes three quarters of each GPU's memory.
export JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}
# With --distributed, JAX would give each process one GPU. srun must not kill hosts that are still saving or exiting.
# shellcheck disable=SC2016  # Each task expands its own SLURM_PROCID.
"$root/tools/run" --extra cuda \
  srun --job-name trainers --export ALL --label --cpu-bind none --kill-on-bad-exit=0 --wait 120 \
  bash -c 'exec "$@" --host-index "$SLURM_PROCID"' task vaultgemma "$@" \
  --coordinator "$address:$port" --hosts "$SLURM_JOB_NUM_NODES" &
step=$!
# A trapped signal ends `wait` early, while the hosts are still saving.
while status=0; wait "$step" || status=$?; kill -0 "$step" 2>/dev/null; do :; done

if ((status == STOPPED)); then
  echo "$failures" >"$tally"
  if $stopping; then status=0; fi
else
  failures=$((failures + 1))
fi
if $stopping || ((status == 0 || status == BAD_INPUT || failures > restarts)); then
  say "the job ended with status $status."
  rm -f "$tally"
else
  say "the job ended with status $status; requeueing it ($failures of $restarts restarts used)."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

#!/usr/bin/env bash
# Train on this host's devices, and resume after a crash.
#
# usage: launch/host.sh cpu|cuda|tpu CONFIG [KEY=VALUE]...
#        launch/host.sh cpu|cuda|tpu check [CONFIG] [KEY=VALUE]...   try the devices, and train nothing
#
# RESTARTS (default 3) limits the resumes. Only a job that a signal killed is resumed: an error that the trainer
# reports, such as a full disk, would come back, and could lose charged steps each time.
set -euo pipefail

case "${1:-}" in
  cpu) extras=() ;;
  cuda | tpu) extras=(--extra "$1") ;;
  *) echo "usage: launch/host.sh cpu|cuda|tpu [check] CONFIG [KEY=VALUE]..." >&2 && exit 2 ;;
esac
export JAX_PLATFORMS=$1  # Without it, JAX falls back to the CPU when the accelerator does not start.
shift
vaultgemma=("$(dirname "$0")/../tools/run" ${extras[@]+"${extras[@]}"} vaultgemma)
if [[ ${1:-} == check ]]; then exec "${vaultgemma[@]}" "$@"; fi

stopping=false job=
trap 'stopping=true; kill -TERM "$job" 2>/dev/null || true' TERM INT
for ((left = ${RESTARTS:-3}; ; left--)); do
  "${vaultgemma[@]}" train "$@" &
  job=$!
  # A trapped signal ends `wait` early, while the job is still saving.
  while status=0; wait "$job" || status=$?; kill -0 "$job" 2>/dev/null; do :; done
  if ((status <= 128 || left <= 0)) || $stopping; then exit "$status"; fi
  echo "launch/host.sh: the job was killed by signal $((status - 128)); resuming." >&2
done

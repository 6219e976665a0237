#!/usr/bin/env bash
# Train on all of this host's NVIDIA GPUs, or on those that CUDA_VISIBLE_DEVICES names.
#
# usage: launch/gpu.sh [--dry-run] CONFIG [KEY=VALUE]...
#        launch/gpu.sh [--dry-run] check [CONFIG] [KEY=VALUE]...   try the GPUs, and train nothing
#
# The shipped config gpu_debug finds faults on public text, and is not private.
set -euo pipefail

runner=(exec)
case "${1:-}" in
  --dry-run) runner=(echo) && shift ;;
  -h | --help) sed -n '2,7s/^# \{0,1\}//p' "$0" && exit ;;
  *) nvidia-smi --list-gpus >&2 || { echo "launch/gpu.sh: no NVIDIA GPU answers. Use launch/host.sh cpu." >&2 && exit 2; } ;;
esac
if [[ $# -eq 0 || $1 == *=* || $1 == --* ]]; then
  echo "launch/gpu.sh: name a config first. To find faults on public text there is gpu_debug, which is not private." >&2
  exit 2
fi

# JAX would take only three quarters of each GPU's memory.
"${runner[@]}" env "XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}" \
  "$(dirname "$0")/host.sh" cuda "$@"

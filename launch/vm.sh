#!/usr/bin/env bash
# What queued.sh runs on each TPU VM. The job is a systemd service, so that it outlives the SSH connection.
#
# usage: vm.sh install | check GRACE [ARGUMENT]... | start RESTARTS GRACE CONFIG [KEY=VALUE]...
#            | status | logs | signal | stop
set -euo pipefail
# shellcheck source=launch/statuses.sh
source "$(dirname "$0")/statuses.sh"

code=$(cd "$(dirname "$0")/.." && pwd)
home=$HOME/vaultgemma-job
unit=vaultgemma.service

refuse() { echo "$HOSTNAME: $*" >&2 && exit 2; }

need_idle() {
  case $(systemctl show --property ActiveState --value "$unit") in
    inactive | failed) ;;
    *) refuse "a job is running. Stop it first." ;;
  esac
}

install_code() {
  need_idle
  # The VM's own Python is too old, so uv fetches one.
  [[ -x $home/uv/bin/uv ]] || python3 -m pip install --quiet --upgrade --target "$home/uv" 'uv>=0.8'
  "$home/uv/bin/uv" venv --quiet --clear --python 3.12 "$home/venv"
  "$home/uv/bin/uv" pip install --quiet --python "$home/venv" --constraints "$code/tools/pins.txt" \
    --reinstall-package vaultgemma "${code}[tpu]"
}

# start_job RESTARTS GRACE VAULTGEMMA_ARGUMENT...
start_job() {
  local restarts=$1 grace=$2
  shift 2
  need_idle
  [[ -x $home/venv/bin/vaultgemma ]] || refuse "the trainer is not installed. Run install."
  # The arguments stay out of the unit, where systemd would expand $ and %.
  printf '%q ' exec "$home/venv/bin/vaultgemma" "$@" >"$home/job"
  cat >"$home/$unit" <<UNIT
[Unit]
StartLimitIntervalSec=infinity
StartLimitBurst=$((restarts + 1))

[Service]
User=$(id -un)
WorkingDirectory=$home
Environment=JAX_PLATFORMS=tpu PYTHONUNBUFFERED=1
ExecStart=/bin/bash $home/job
LimitMEMLOCK=infinity
LimitNOFILE=131072
KillMode=mixed
TimeoutStopSec=$grace
Restart=on-failure
RestartPreventExitStatus=$BAD_INPUT
# systemd takes death by SIGTERM for success.
RestartForceExitStatus=SIGTERM
# The other hosts take up to a minute to exit. An earlier start would meet the old coordinator.
RestartSec=90
UNIT
  sudo cp "$home/$unit" /run/systemd/system/
  sudo systemctl daemon-reload
  sudo systemctl reset-failed "$unit" 2>/dev/null || true  # Clears the count of starts; fails on a first launch.
  sudo systemctl start "$unit"
}

stop_job() {
  [[ $(systemctl show --property LoadState --value "$unit") == not-found ]] || sudo systemctl stop "$@" "$unit"
}

case ${1:-} in
  install) install_code ;;
  check) start_job 0 "$2" check "${@:3}" --distributed ;;
  start) start_job "$2" "$3" train "${@:4}" --distributed --stopped-status "$STOPPED" ;;
  status) echo "$HOSTNAME $(systemctl show --property SubState,ExecMainStatus,NRestarts "$unit" | paste -sd ' ' -)" ;;
  logs) sudo journalctl --unit "$unit" --follow --lines 200 --output cat ;;
  signal) stop_job --no-block ;;
  stop) stop_job ;;
  *) refuse "'${1:-}' is not an action of vm.sh." ;;
esac

#!/usr/bin/env bash
# Train on TPU slices in a GKE cluster, through XPK.
#
# usage: launch/xpk.sh [--dry-run] ACTION NAME ...
#
#   setup NAME XPK_FLAG...             create the cluster; give --on-demand, --spot, --flex or --reservation=R
#   install NAME                       build this checkout's code into IMAGE, and push it
#   check NAME [CONFIG] --scratch URL  start a job that tries the devices; logs shows its table
#   launch NAME CONFIG [KEY=VALUE]...  start the job
#   status NAME                        show the job's state
#   logs NAME [SLICE WORKER]           follow one host's output
#   stop NAME                          save, and remove the job
#   resume NAME CONFIG [KEY=VALUE]...  stop, then launch
#   teardown NAME                      stop, then delete the cluster; buckets and images stay
#
# Settings: PROJECT, ZONE, TPU_TYPE, IMAGE, SLICES (1), CLUSTER (NAME), RESTARTS (3), GRACE (600 seconds).
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

need_cluster() {
  need_cloud
  : "${CLUSTER:=$name}"
  need CLUSTER '[a-z]([-a-z0-9]{0,38}[a-z0-9])?' "a name of up to 40 small letters, digits and hyphens"
  cluster=(--cluster "$CLUSTER" --project "$PROJECT" --zone "$ZONE")
}

need_image() {
  need IMAGE '[a-z0-9][-a-z0-9._:/]*/[-a-z0-9._]+:[-A-Za-z0-9._]+' "REGISTRY/PATH:TAG, with a new tag for each build"
}

# Points kubectl at the cluster. XPK's clusters are regional.
connect() { run gcloud container clusters get-credentials "$CLUSTER" --project "$PROJECT" --location "${ZONE%-*}"; }

stop_job() {
  connect || return  # Or kubectl would delete from the cluster that it used last.
  # `xpk workload delete` fails if the job is gone, and returns while the hosts are still saving.
  run kubectl delete jobset "$name" --namespace default --ignore-not-found || return
  run kubectl delete pods --namespace default --selector "xpk.google.com/workload=$name" --timeout "$((GRACE + 60))s"
}

need_workload() { need_cluster && need_slices && need_image && need_cloud_job "$@"; }

do_setup() {
  need_cluster && need_slices
  run xpk cluster create "${cluster[@]}" --tpu-type "$TPU_TYPE" --num-slices "$SLICES" "$@"
}

do_install() {
  need_nothing "$@" && need_image
  make_bundle
  run mkdir "$scratch/context"
  run tar -xzf "$bundle" -C "$scratch/context"
  run docker build --platform linux/amd64 --file "$scratch/context/launch/Dockerfile" --tag "$IMAGE" "$scratch/context"
  run docker push "$IMAGE"
}

# create_workload RESTARTS VAULTGEMMA_ARGUMENT...
create_workload() {
  local command dollars='$$'
  # XPK passes SIGTERM only to the subshell that it starts, which must therefore become the trainer.
  command=$(quoted exec vaultgemma "${@:2}")
  # Kubernetes expands $(NAME) in a command, and turns $$ into $. XPK restarts after 127 to 255 unasked.
  run xpk workload create "${cluster[@]}" --workload "$name" --tpu-type "$TPU_TYPE" --num-slices "$SLICES" \
    --docker-image "$IMAGE" --max-restarts "$1" --restart-on-exit-codes "$FAILED,$HOST_LOST,$STOPPED" \
    --termination-grace-period-seconds "$GRACE" --command "${command//\$/$dollars}"
}

do_check() {
  need_cluster && need_slices && need_image && need_cloud_check "$@"
  create_workload 0 check "$@" --distributed
}

do_launch() {
  need_workload "$@"
  create_workload "$RESTARTS" train "$@" --distributed --stopped-status "$STOPPED"
}

do_status() {
  need_nothing "$@" && need_cluster
  run xpk workload list "${cluster[@]}" --filter-by-job "$name"
}

do_logs() {
  need_host "$@" && need_cluster
  connect
  run kubectl logs --namespace default --follow --tail 200 --selector \
    "xpk.google.com/workload=$name,jobset.sigs.k8s.io/job-index=$slice,batch.kubernetes.io/job-completion-index=$worker"
}

do_stop() {
  need_nothing "$@" && need_cluster
  stop_job
}

do_resume() {
  need_workload "$@"
  stop_job
  do_launch "$@"
}

do_teardown() {
  need_nothing "$@" && need_cluster
  # A cluster whose set-up failed halfway is billed all the same.
  stop_job || say "the job did not confirm the stop; deleting the cluster anyway."
  run xpk cluster delete "${cluster[@]}"
}

main "$@"

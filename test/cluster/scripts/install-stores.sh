#!/bin/bash
# Installs the chart on the cluster with guests, with backends of testdata/stores. Usage: install-stores.sh BACKEND...
. "$(dirname "$0")/lib.sh"
[ -d "$LAB" ] || die "the cluster that is up has no guests: run make pods-up"
cd "$HERE/../testdata/stores"

# The last installation's controller may have left leases that last for minutes.
in_net helm status hawser --namespace kube-system &>/dev/null ||
  kubectl --namespace kube-system get leases --output name | { grep hawser || true; } |
  in_net xargs -r kubectl --namespace kube-system delete >/dev/null

values=()
for name in common "$@"; do values+=(--values "$name.yaml"); done
in_net helm upgrade --install --reset-values hawser "$REPO/deploy/helm/hawser" --namespace kube-system \
  "${values[@]}" >/dev/null
kubectl --namespace kube-system rollout status --timeout=15m daemonsets,statefulsets,deployments \
  --selector app.kubernetes.io/name=hawser >/dev/null

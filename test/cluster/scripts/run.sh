#!/bin/bash
# Runs a command against the cluster that is up: kubectl, helm, or a test binary by way of go test -exec.
. "$(dirname "$0")/lib.sh"
[ -e "$STATE/up" ] || die "no cluster is up: run make cluster-up"
in_net "$@"

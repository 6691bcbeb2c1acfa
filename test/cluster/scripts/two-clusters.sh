#!/bin/bash
# Tests copies and backups, and then restoreFrom, each on two clusters in turn. The second has nothing of the first but
# a directory with the S3 server's data. Arguments name the clusters to run, such as: OldCluster NewCluster.
. "$(dirname "$0")/lib.sh"
trap '"$HERE/down.sh"; rm -rf "$WORK/offsite"' EXIT
rm -rf "$WORK/offsite"
[ $# -gt 0 ] || set -- FirstCluster SecondCluster OldCluster NewCluster
for tests; do
  "$HERE/up.sh" "${built:-}"
  built=--same-image
  for step in offsite snapshots; do "$HERE/$step.sh"; done
  go test -C "$REPO" -tags cluster,long -exec "$HERE/run.sh" -count 1 -timeout 90m -v -run "^Test$tests" ./test/cluster
done

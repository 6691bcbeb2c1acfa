#!/bin/bash
# Runs the cluster tests that fit into CI: those of the code that deletes things.
. "$(dirname "$0")/lib.sh"
trap '"$HERE/down.sh"' EXIT

tests() {
  go test -C "$REPO" -tags cluster,long -exec "$HERE/run.sh" -count 1 -parallel 8 -timeout 15m -run "^($1)\$" \
    ./test/cluster
}
moves='TestAMovesAdvice.*|TestGivingUpAMoveKeepsTheLastCopy|TestAPodThatStartsDuring.*|TestAForgedJournal.*'
moves+='|TestAMovedVolumeOutlives.*'

# The first test on each cluster needs a new one.
"$HERE/up.sh"
tests TestUpgradeTakesOverBackupsSchedulesAndAMove
tests "$moves|TestBackups.*|TestOrphans.*|TestADeletedNode.*"
"$HERE/up.sh" --same-image
tests TestPostgresOutlivesAMoveAFullDiskAndItsNamespace

#!/bin/bash
# Runs the tests that need Helm and no cluster. Their names begin with TestChart.
. "$(dirname "$0")/lib.sh"
once install_helm
go test -C "$REPO" -tags cluster -count 1 -run '^TestChart' ./test/cluster

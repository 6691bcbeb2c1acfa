#!/bin/bash
# Starts a new cluster, runs a command, and removes the cluster whatever happens.
. "$(dirname "$0")/lib.sh"
trap '"$HERE/down.sh"' EXIT
"$HERE/up.sh"
"$@"

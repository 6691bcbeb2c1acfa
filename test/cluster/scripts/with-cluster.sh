#!/bin/bash
# Starts a new cluster, runs a command, and removes the cluster whatever happens.
# Usage: with-cluster.sh [--guests] CMD...
. "$(dirname "$0")/lib.sh"
trap '"$HERE/down.sh"' EXIT
if [ "$1" = --guests ]; then
  "$HERE/up.sh" --guests
  shift
else
  "$HERE/up.sh"
fi
"$@"

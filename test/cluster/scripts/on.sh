#!/bin/bash
# Runs a command on a node of the cluster that is up. Usage: on.sh NODE CMD...
. "$(dirname "$0")/lib.sh"
on "$@"

#!/bin/bash
# Stops a node's kubelet and starts it again. Usage: restart-kubelet.sh NODE
. "$(dirname "$0")/lib.sh"
stop_daemon "$1" kubelet TERM
start_kubelet "$1"

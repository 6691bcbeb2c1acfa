#!/bin/bash
# Changes how long a node may be silent before Kubernetes shows it as unreachable. Usage: node-grace.sh DURATION
. "$(dirname "$0")/lib.sh"
stop_daemon control kube-controller-manager KILL
start_controller_manager "$1"

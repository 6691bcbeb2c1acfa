#!/bin/bash
# Stops a node's kubelet and starts it again. Usage: restart-kubelet.sh NODE
. "$(dirname "$0")/lib.sh"
pid=$(on "$1" cat /run/kubelet.pid)
on "$1" kill "$pid"
retry 60 on "$1" test ! -e "/proc/$pid"
start_kubelet "$1"

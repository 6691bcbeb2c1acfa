#!/bin/bash
# Cuts a guest node's power under its running pods, or boots it again. Usage: power.sh NODE off|on
. "$(dirname "$0")/lib.sh"
is_guest "${1:-}" || die "usage: power.sh node1|node2 off|on, on the cluster with guests"
case ${2:-} in
  off) stop_daemon control "$1" KILL ;;
  on) boot_node "$1" ;;
  *) die "usage: power.sh node1|node2 off|on" ;;
esac

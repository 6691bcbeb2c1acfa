#!/bin/bash
# Begins or ends a fault of a node, under its running pods. Only a guest can lose power.
# Usage: fault.sh NODE power-off|power-on|hang|wake|cut-api|join-api
. "$(dirname "$0")/lib.sh"
node=${1:-}

# halt SIGNAL STATE: stop or continue a guest's emulator, or all the programs of a native node.
halt() {
  if is_guest "$node"; then
    on control kill "-$1" "$(on control cat "/run/$node.pid")"
  else
    echo "$2" >"$(grep ^/sys/fs/cgroup/freezer/ "$STATE/$node/cgroups")/freezer.state"
  fi
}

case ${2:-} in
  power-off) stop_daemon control "$node" KILL ;;
  power-on) boot_node "$node" ;;
  hang) halt STOP FROZEN ;;
  wake) halt CONT THAWED ;;
  cut-api) on "$node" ip route add blackhole "$API" ;;
  join-api) on "$node" ip route delete blackhole "$API" ;;
  *) die "usage: fault.sh NODE power-off|power-on|hang|wake|cut-api|join-api" ;;
esac

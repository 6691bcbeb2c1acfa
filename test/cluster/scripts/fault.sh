#!/bin/bash
# Begins or ends a fault of a node, under its running pods.
# A native node that loses power has all its programs killed. That is gentler, since its filesystems are then unmounted.
# Usage: fault.sh NODE power-off|power-on|hang|wake|cut-api|join-api
. "$(dirname "$0")/lib.sh"
node=${1:-}

# halt SIGNAL STATE: stop or continue a guest's emulator, or all the programs of a native node.
halt() {
  if is_guest "$node"; then
    on control kill "-$1" "$(on control cat "/run/$node.pid")"
  else
    freeze_box "$node" "$2"
  fi
}

power_off() {
  if is_guest "$node"; then
    stop_daemon control "$node" KILL
  else
    in_net ip link delete "$node"
    remove_box "$node"
  fi
}

power_on() {
  if is_guest "$node"; then
    boot_node "$node"
  else
    boot_native "$node"
    start_kubelet "$node"
  fi
}

case ${2:-} in
  power-off) power_off ;;
  power-on) power_on ;;
  hang) halt STOP FROZEN ;;
  wake) halt CONT THAWED ;;
  cut-api) on "$node" ip route add blackhole "$API" ;;
  join-api) on "$node" ip route delete blackhole "$API" ;;
  *) die "usage: fault.sh NODE power-off|power-on|hang|wake|cut-api|join-api" ;;
esac

#!/bin/bash
# Begins or ends a fault of a node, under its running pods.
# A native node that loses power has all its programs killed. That is gentler, since its filesystems are then unmounted.
# A node that stalls runs no program, as under an extreme load, but its kernel still answers. One that hangs is silent.
. "$(dirname "$0")/lib.sh"
node=${1:-}
usage="usage: fault.sh NODE power-off|power-on|hang|wake|cut-api|join-api|stop-kubelet|start-kubelet
       fault.sh NATIVE-NODE stall|resume|cut-network|join-network
       fault.sh control stop-api|start-api"

# plug master boxes|nomaster: connect a native node to the others, or drop all its packets.
plug() { in_net ip link set "$node" "$@"; }

# halt SIGNAL STATE PLUG...: stop or continue a guest's emulator, or a native node's programs and network.
halt() {
  if is_guest "$node"; then
    on control kill "-$1" "$(on control cat "/run/$node.pid")"
  else
    plug "${@:3}"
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

# Kubelet exits if containerd is still recovering its containers, and no systemd would start it again.
kubelet_stays_up() {
  start_kubelet "$node"
  sleep 5
  on "$node" test -e "/proc/$(on "$node" cat /run/kubelet.pid)"
}

power_on() {
  if is_guest "$node"; then
    boot_node "$node"
  else
    boot_native "$node"
    retry 120 kubelet_stays_up
  fi
}

case ${2:-} in
  power-off) power_off ;;
  power-on) power_on ;;
  hang) halt STOP FROZEN nomaster ;;
  wake) halt CONT THAWED master boxes ;;
  stall) freeze_box "$node" FROZEN ;;
  resume) freeze_box "$node" THAWED ;;
  cut-network) plug nomaster ;;
  join-network) plug master boxes ;;
  stop-kubelet) stop_daemon "$node" kubelet TERM ;;
  start-kubelet) start_kubelet "$node" ;;
  stop-api) stop_daemon control kube-apiserver KILL ;;
  start-api) start_api_server && retry 240 kubectl get --raw /readyz ;;
  cut-api) on "$node" ip route add blackhole "$API" ;;
  join-api) on "$node" ip route delete blackhole "$API" ;;
  *) die "$usage" ;;
esac

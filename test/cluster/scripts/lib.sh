# shellcheck shell=bash
# Shared by the scripts beside this file.
set -euo pipefail
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
REPO=${HERE%/test/cluster/scripts}

# WORK holds tools and images, and STATE the running cluster. The nodes cover /run, /var/lib and /var/log
# with directories of their own, so neither can be there.
WORK=$(realpath -m "${HAWSER_CLUSTER_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/hawser/cluster}")
STATE=$WORK/state
# shellcheck disable=SC2034 # for the scripts that source this file
API=10.96.0.1 # ClusterIP of the "kubernetes" Service. The API server owns it, so no kube-proxy is needed.
# shellcheck disable=SC2034 # for the scripts that source this file
DNS=10.96.0.10 # CoreDNS owns this one in the same way.
export HAWSER_CLUSTER_DIR=$WORK PATH=$WORK/bin:$PATH KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/kubecache

die() {
  echo "$*" >&2
  exit 1
}

case $WORK in
  /run/* | /var/lib/* | /var/log/*) die "set HAWSER_CLUSTER_DIR to a directory outside /run, /var/lib and /var/log" ;;
esac
mkdir -p "$WORK"/{bin,images}
# shellcheck source=../../../deploy/image/lib.sh
. "$REPO/deploy/image/lib.sh"

# on PLACE CMD...: run CMD in all namespaces of a box (control or a native node), in a guest, or in the lab's root.
on() {
  if [ "$1" = lab ]; then
    on control "${IN_LAB[@]}" "${@:2}"
  elif is_guest "$1"; then
    in_net "$LAB/ask" "203.0.113.1${1#node}" "${@:2}"
  else
    nsenter --target "$(<"$STATE/$1/pid")" --all --wdns="$PWD" -- "${@:2}"
  fi
}
is_guest() { [ -e "$STATE/$1/guest" ]; }

# A cluster with guests has a lab (see test/lab) in its control box. The guests see $LAB/lab as /lab.
LAB=$STATE/lab
IN_LAB=(chroot "$LAB/root" env PATH=/usr/local/bin:/usr/sbin:/usr/bin TMPDIR=/tmp)

# in_net CMD...: run CMD where the API server is reachable; files stay the caller's.
in_net() { nsenter --target "$(<"$STATE/control/pid")" --net -- "$@"; }
kubectl() { in_net kubectl "$@"; }

# daemon BOX CMD...: start CMD in the background in the box and in its cgroups. Its pid is in the box's /run/CMD.pid.
daemon() { named_daemon "$1" "$2" "${@:2}"; }

# named_daemon BOX NAME CMD...: daemon, with NAME in place of CMD in the names of the log and the pid file.
named_daemon() {
  (
    while read -r dir; do echo 0 >"$dir/cgroup.procs"; done <"$STATE/$1/cgroups"
    # shellcheck disable=SC2016 # the inner shell expands these
    on "$1" env -i PATH="$PATH" setsid --fork sh -c 'echo $$ >"/run/$0.pid" && exec "$@"' "${@:2}"
  ) </dev/null >>"$STATE/$1/$2.log" 2>&1
}

# stop_daemon PLACE NAME SIGNAL: signal a daemon, and wait until it has ended.
stop_daemon() {
  local pid
  pid=$(on "$1" cat "/run/$2.pid")
  on "$1" kill "-$3" "$pid"
  retry 120 on "$1" test ! -e "/proc/$pid"
}

start_api_server() {
  cd "$STATE"
  daemon control kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --secure-port 443 --advertise-address 10.0.0.254 --service-cluster-ip-range 10.96.0.0/24 \
    --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens.csv \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file sa.key --service-account-signing-key-file sa.key \
    --kubelet-preferred-address-types InternalIP
}

# start_controller_manager GRACE: a node that is silent for GRACE counts as unreachable.
start_controller_manager() {
  cd "$STATE"
  daemon control kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0 \
    --root-ca-file api.crt --service-account-private-key-file sa.key --flex-volume-plugin-dir /run/flex \
    --node-monitor-grace-period "$1"
}

# box NAME: start box-init.sh in new namespaces, in cgroups below the caller's own.
box() {
  cd "$STATE"
  mkdir -p "$1"
  local controller path dir
  while IFS=: read -r _ controller path; do
    controller=${controller#name=}
    dir=/sys/fs/cgroup/${controller:-unified}${path%/}/k8s-test-$$-$1
    mkdir "$dir"
    echo "$dir" >>"$1/cgroups"
    [ "$controller" != cpuset ] || for f in cpuset.{cpus,mems}; do cat "$dir/../$f" >"$dir/$f"; done
  done </proc/self/cgroup
  (
    while read -r dir; do echo 0 >"$dir/cgroup.procs"; done <"$1/cgroups"
    exec setsid unshare --net --mount --uts --ipc --cgroup --pid --fork --mount-proc \
      "$HERE/box-init.sh" "$STATE/$1"
  ) </dev/null >"$1/init.log" 2>&1 &
  retry 60 test -e "$1/ready"
  pgrep -P $! >"$1/pid"
}

# freeze_box NAME FROZEN|THAWED
freeze_box() {
  local dir
  dir=$(grep /freezer/ "$STATE/$1/cgroups") && echo "$2" >"$dir/freezer.state"
}

# remove_box NAME: kill all that runs in a box. Its files stay.
remove_box() {
  local dir
  freeze_box "$1" THAWED 2>/dev/null || true # its cgroups may be gone
  while read -r dir; do retry 60 remove_cgroup "$dir"; done <"$STATE/$1/cgroups"
  rm -f "$STATE/$1"/{cgroups,ready}
}

# remove_cgroup DIR: kill the members of DIR and of its children, then remove them all.
remove_cgroup() {
  [ -d "$1" ] || return 0
  # shellcheck disable=SC2038 # xargs gets process ids, not file names
  find "$1" -name cgroup.procs -exec cat {} + | xargs -r kill -KILL || true
  find "$1" -depth -type d -delete
}

# boot_native NAME: start a native node's box, its network and its containerd.
boot_native() {
  local node=$1 n=${1#node}
  box "$node"
  in_net ip link add "$node" up master boxes type veth peer name eth0 netns "$(<"$node/pid")"
  on "$node" sh -ec "
    ip link set eth0 up
    ip addr add 10.0.0.$n/24 dev eth0
    ip route add default via 10.0.0.254"
  in_net ip route replace "10.244.$n.0/24" via "10.0.0.$n"
  daemon "$node" containerd --config "$STATE/$node/containerd.toml"
  retry 60 on "$node" ctr version
}

start_kubelet() {
  cd "$STATE"
  if is_guest "$1"; then
    on "$1" /lab/cluster/guest-node.sh kubelet
  else
    daemon "$1" kubelet --config "$STATE/$1/kubelet.yaml" --kubeconfig "$STATE/$1.conf" --node-ip "10.0.0.${1#node}" \
      --node-labels emulated=false
  fi
}

# boot_guest NAME [guest.sh's ARGUMENTS...]: power a guest on, and wait until it takes commands.
boot_guest() {
  # Left to itself, a starved guest gives up the TSC for a timer that is far slower to emulate.
  # With precise timers, it would spend its time on the naps of Go's runtime.
  named_daemon control "$1" "${IN_LAB[@]}" \
    KERNEL_OPTIONS='tsc=reliable nowatchdog init_on_alloc=0 audit=0 highres=off preempt=none' \
    /lab/scripts/guest.sh "${1#node}" "${@:2}"
  retry 300 on "$1" true
}

# boot_node NAME: boot a guest with the disk that guests.sh made for it, and start what a node runs.
boot_node() {
  boot_guest "$1" -m 3072 -drive "file=/tmp/$1.node,format=qcow2,if=virtio,cache=unsafe"
  on "$1" /lab/cluster/guest-node.sh boot
  start_kubelet "$1"
}

# image NAME BASE FILES [BUILDAH CONFIG FLAGS...]: make an image of BASE with FILES at its root.
image() {
  local container
  container=$(buildah from --pull-never "$2")
  buildah copy -q "$container" "$3" /
  buildah config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "${@:4}" "$container"
  buildah commit -q --rm --timestamp 0 "$container" "$1" >/dev/null
}

# program_image NAME PROGRAM: make an image that runs a program of this machine.
program_image() {
  local root=$WORK/rootfs-program
  rm -rf "$root"
  install -D "$2" "$root/program"
  # With cgo on, Go links the C library.
  { ldd "$root/program" 2>/dev/null || true; } | { grep -o '/[^ ]*' || true; } | xargs -r cp --parents -t "$root"
  image "$1" scratch "$root" --entrypoint '["/program"]'
}

# save_image SET NAME: add an image to a set, which is a directory of archives.
save_image() {
  local archive
  archive=$WORK/images/$1/$(basename "${2%:*}").tar
  mkdir -p "$WORK/images/$1"
  rm -f "$archive" # buildah replaces none
  buildah push -q "$2" "docker-archive:$archive:$2"
}

# load_images SET: import a set of images into both native nodes.
load_images() {
  local first second
  read -r first second <"$STATE/natives"
  both load_into "$first" "$1" -- load_into "$second" "$1"
}
load_into() {
  local archive
  for archive in "$WORK/images/$2"/*.tar; do on "$1" ctr -n k8s.io images import "$archive" >/dev/null; done
}

# load_into_guests IMAGE: import an image into any guest nodes, without the layers that they have: those take minutes.
load_into_guests() { ! is_guest node1 || both load_into_guest node1 "$1" -- load_into_guest node2 "$1"; }
load_into_guest() {
  local dir=$LAB/lab/cluster/$1-image blobs=/opt/node/containerd/io.containerd.content.v1.content/blobs/sha256
  rm -rf "$dir"
  buildah push -q --disable-compression "$2" "oci:$dir:$2"
  on "$1" ls "$blobs" | (cd "$dir/blobs/sha256" && xargs rm -f)
  tar -C "$dir" -cf "$dir.tar" .
  on "$1" ctr -n k8s.io images import "/lab/cluster/$1-image.tar" >/dev/null
  rm -r "$dir" "$dir.tar"
}

# both CMD... -- CMD...: run two commands at once; fail, when both have ended, if either did.
both() {
  local first=() pids=() pid status=0
  while [ "$1" != -- ]; do first+=("$1") && shift; done
  "${first[@]}" &
  pids+=($!)
  "${@:2}" &
  pids+=($!)
  for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
  return "$status"
}

# retry SECONDS CMD...: repeat CMD until it succeeds; show its last output if it never does.
retry() {
  local out end=$((SECONDS + $1))
  until out=$("${@:2}" 2>&1); do
    ((SECONDS < end)) || die "timed out: ${*:2}: $out"
    sleep 0.5
  done
}

# conda_env NAME PACKAGE...: install packages from conda-forge in $WORK/NAME.
conda_env() {
  command -v micromamba >/dev/null || die "micromamba is not on PATH; install it to get Helm and Kubernetes from conda-forge"
  rm -rf "${WORK:?}/$1"
  micromamba create -y -q -p "$WORK/$1" --override-channels -c conda-forge "${@:2}" >/dev/null
}

install_helm() {
  conda_env helm kubernetes-helm=4.2.0
  ln -sf "$WORK/helm/bin/helm" "$WORK/bin/"
}

# quick_go COMMAND ARGS...: compile Kubernetes code for the shortest build, not the fastest program. The standard
# library and gRPC keep their usual flags, so that they come from the cache of the project's own build.
quick_go() {
  GOGC=off GOMEMLIMIT=1GiB go "$1" -gcflags='all=-N -l -dwarf=false' -gcflags={std,golang.org/...,google.golang.org/...}= \
    -ldflags='-s -w' "${@:2}"
}

#!/bin/bash
# Installs and builds all that the test cluster needs, except the driver. Steps that are current are skipped.
. "$(dirname "$0")/lib.sh"
[ "$EUID" = 0 ] || die "the test cluster needs root"
cd "$HERE/../tools"

install_kubernetes() {
  conda_env k8s kubernetes-{server,node,client}=1.34.3 etcd=3.4.16
  # The rest of that bin folder would shadow system programs.
  ln -sf "$WORK"/k8s/bin/{etcd,kube-apiserver,kube-controller-manager,kube-scheduler,kubelet,kubectl} "$WORK/bin/"
}

install_coredns() {
  conda_env coredns coredns=1.8.4
  ln -sf "$WORK/coredns/bin/coredns" "$WORK/bin/"
}

module() { go list -m -f "{{.$1}}" "github.com/kubernetes-csi/$2"; }

build_sidecars() {
  quick_go build -o "$WORK/sidecars/" tool ./attacher
  install -Dm644 -t "$WORK/snapshots" "$(module Dir external-snapshotter/client/v8)"/config/crd/*snapshot.storage*.yaml \
    "$(module Dir external-snapshotter/v8)/deploy/kubernetes/snapshot-controller/rbac-snapshot-controller.yaml"
}

# The sidecars take their upstream names, so the chart's defaults find them only if it pins the versions built here.
build_tool_images() {
  local root=$WORK/rootfs upstream=registry.k8s.io/sig-storage name program
  rm -rf "$root" "$WORK/images/tools"
  mkdir -p "$root/bin"
  mkdir -m 1777 "$root/tmp"
  cp /bin/busybox "$root/bin/"
  for program in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$program"; done
  image localhost/busybox:dev scratch "$root" --cmd sh
  save_image tools localhost/busybox:dev
  image localhost/pause:dev scratch "$root" --entrypoint '["sleep","inf"]'
  save_image tools localhost/pause:dev

  for name in "$upstream/csi-provisioner:$(module Version external-provisioner/v6)" \
    "$upstream/csi-resizer:$(module Version external-resizer/v2)" \
    "$upstream/"{csi-snapshotter,snapshot-controller}":$(module Version external-snapshotter/v8)"; do
    program_image "$name" "$WORK/sidecars/$(basename "${name%:*}")"
    save_image tools "$name"
  done
}

conda_tools() {
  once install_helm
  once install_kubernetes
  once install_coredns
}

debian_images() {
  "$REPO/scripts/need-packages" "The test cluster" busybox-static containerd containernetworking-plugins iproute2 \
    iptables openssl postgresql-15 procps
  prepare_image
}

downloads() { both conda_tools -- debian_images; }

exec 9>"$WORK/setup.lock"
flock 9
both downloads -- once build_sidecars go.mod attacher/*.go
once build_tool_images "$WORK/stamps/build_sidecars"

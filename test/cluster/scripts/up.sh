#!/bin/bash
# Starts a Kubernetes cluster of two nodes, with the images that setup.sh and image.sh build.
# The control plane and each node run in a "box": a cgroup and a full set of namespaces of its own.
# The boxes are wired only to each other, so no traffic can leave. Logs: $STATE/BOX/*.log.
# With --guests, node1 and node2 are lab guests, which guests.sh adds, and the native nodes are node4 and node5.
# With --same-image, the driver's image is the one that was last built.
. "$(dirname "$0")/lib.sh"

[ -d /sys/fs/cgroup/memory ] || die "the test cluster needs a host with cgroup v1, alone or hybrid"
case ${1:-} in
  "" | --same-image) natives=(node1 node2) guests=() grace=50s ;;
  --guests) natives=(node4 node5) guests=(node1 node2) grace=5m ;; # a guest on a busy machine is slow, not lost
  *) die "usage: up.sh [--guests | --same-image]" ;;
esac
"$HERE/down.sh"
mkdir -p "$STATE"
cd "$STATE"
echo "${natives[*]}" >natives

# user NAME GROUP FILE: add a bearer token and write its kubeconfig.
user() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,$1,$1,$2" >>tokens.csv
  cat >"$3" <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "https://$API", certificate-authority-data: "$(base64 -w0 api.crt)"}}]
users: [{name: test, user: {token: "$token"}}]
END
}

openssl req -x509 -newkey rsa:2048 -nodes -days 30 -keyout api.key -out api.crt -subj /CN=kubernetes \
  -addext "subjectAltName=IP:$API,DNS:kubernetes.default.svc" 2>/dev/null
openssl genrsa -out sa.key 2048
user admin system:masters admin.conf
for node in "${natives[@]}" "${guests[@]}"; do user "system:node:$node" system:nodes "$node.conf"; done

box control
# A cgroup competes for the processors as one program does, and this one will also hold three machines and their servers.
[ ${#guests[@]} = 0 ] || echo 4096 >"$(grep -E '^/sys/fs/cgroup/cpu[,/]' control/cgroups)/cpu.shares"
on control sh -ec "
  ip addr add $API/32 dev lo
  ip addr add $DNS/32 dev lo
  ip link add boxes up address 02:00:00:00:00:fe type bridge # or it would change when a node loses power
  ip addr add 10.0.0.254/24 dev boxes"
daemon control etcd --data-dir /run/etcd --logger zap \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
start_api_server

for node in "${natives[@]}"; do
  n=${node#node}
  mkdir -p "$node/cni"
  cat >"$node/cni/pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.244.$n.0/24"}}]}
END
  cat >"$node/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
  disable_apparmor = true
  device_ownership_from_security_context = true # so that a pod that is not root can use a raw volume
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$STATE/$node/cni" }
END
  cat >"$node/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: $(</proc/self/oom_score_adj)
protectKernelDefaults: true # fail rather than change a machine-wide sysctl; see box-init.sh
makeIPTablesUtilChains: false
evictionHard: {memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
clusterDNS: [$DNS]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volumeplugins
syncFrequency: 5s # a mounted volume is resized at the pod's next sync
volumeStatsAggPeriod: 5s
END
  boot_native "$node"
done
load_images tools

retry 240 kubectl get --raw /readyz
start_controller_manager "$grace"
daemon control kube-scheduler --kubeconfig admin.conf --leader-elect=false --secure-port 0
cat >Corefile <<END
cluster.local {
  bind $DNS
  kubernetes {
    kubeconfig $KUBECONFIG test
  }
}
. {
  bind $DNS
  template ANY ANY {
    rcode NXDOMAIN
  }
}
END
daemon control coredns -conf Corefile
for node in "${natives[@]}"; do start_kubelet "$node"; done
[ "${1:-}" = --same-image ] || "$HERE/image.sh"
load_images driver

for node in "${natives[@]}"; do retry 180 kubectl wait --for=condition=Ready "node/$node" --timeout=5s; done
[ ${#guests[@]} = 0 ] || "$HERE/guests.sh"
retry 60 kubectl get serviceaccount default
retry 60 kubectl get configmap kube-root-ca.crt
retry 60 in_net busybox nslookup -type=a kubernetes.default.svc.cluster.local "$DNS"
touch up
echo "cluster up in ${SECONDS}s"

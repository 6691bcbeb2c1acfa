#!/bin/bash
# Starts a Kubernetes cluster of two nodes, with the images that setup.sh and image.sh build.
# The control plane and each node run in a "box": a cgroup and a full set of namespaces of its own.
# The boxes are wired only to each other, so no traffic can leave. Logs: $STATE/BOX/*.log.
# With --guests, node1 and node2 are lab guests, which guests.sh adds, and the native nodes are node4 and node5.
. "$(dirname "$0")/lib.sh"

[ -d /sys/fs/cgroup/memory ] || die "the test cluster needs a host with cgroup v1, alone or hybrid"
case ${1:-} in
  "") natives=(node1 node2) guests=() grace=50s ;;
  --guests) natives=(node4 node5) guests=(node1 node2) grace=5m ;; # a guest on a busy machine is slow, not lost
  *) die "usage: up.sh [--guests]" ;;
esac
"$HERE/down.sh"
mkdir -p "$STATE"
cd "$STATE"
echo "${natives[*]}" >natives

# box NAME: start box-init.sh in new namespaces, in cgroups below the caller's own.
box() {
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
  ip link add boxes up type bridge
  ip addr add 10.0.0.254/24 dev boxes"
daemon control etcd --data-dir /run/etcd --logger zap \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
daemon control kube-apiserver --etcd-servers http://127.0.0.1:2379 \
  --secure-port 443 --advertise-address 10.0.0.254 --service-cluster-ip-range 10.96.0.0/24 \
  --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens.csv \
  --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
  --service-account-issuer https://kubernetes.default.svc \
  --service-account-key-file sa.key --service-account-signing-key-file sa.key \
  --kubelet-preferred-address-types InternalIP

for node in "${natives[@]}"; do
  n=${node#node}
  box "$node"
  in_net ip link add "$node" up master boxes type veth peer name eth0 netns "$(<"$node/pid")"
  on "$node" sh -ec "
    ip link set eth0 up
    ip addr add 10.0.0.$n/24 dev eth0
    ip route add default via 10.0.0.254"
  in_net ip route add "10.244.$n.0/24" via "10.0.0.$n"

  mkdir "$node/cni"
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
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volumeplugins
syncFrequency: 5s # a mounted volume is resized at the pod's next sync
volumeStatsAggPeriod: 5s
END
  daemon "$node" containerd --config "$STATE/$node/containerd.toml"
  retry 60 on "$node" ctr version
done
load_images tools

retry 240 kubectl get --raw /readyz
start_controller_manager "$grace"
daemon control kube-scheduler --kubeconfig admin.conf --leader-elect=false --secure-port 0
for node in "${natives[@]}"; do start_kubelet "$node"; done
"$HERE/image.sh"
load_images driver

for node in "${natives[@]}"; do retry 180 kubectl wait --for=condition=Ready "node/$node" --timeout=5s; done
[ ${#guests[@]} = 0 ] || "$HERE/guests.sh"
retry 60 kubectl get serviceaccount default
retry 60 kubectl get configmap kube-root-ca.crt
touch up
echo "cluster up in ${SECONDS}s"

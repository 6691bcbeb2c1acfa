#!/bin/bash
# Runs CoreDNS on each native node's loopback, where pods with the host's network ask. It knows only the Services.
. "$(dirname "$0")/lib.sh"
install_coredns() {
  conda_env coredns coredns=1.8.4
  ln -sf "$WORK/coredns/bin/coredns" "$WORK/bin/"
}
once install_coredns

# With the root as the cluster's domain, NAME.NAMESPACE.svc needs no search path.
cat >"$STATE/Corefile" <<END
. {
  bind 127.0.0.1
  kubernetes . {
    kubeconfig $KUBECONFIG test
  }
}
END
for node in $(<"$STATE/natives"); do daemon "$node" coredns -conf "$STATE/Corefile"; done

#!/bin/bash
# Runs Kubernetes' external storage suite on an xfs class in the cluster that is up. Arguments go to Ginkgo.
. "$(dirname "$0")/lib.sh"
cd "$HERE/../e2e"
out=$WORK/e2e

build_e2e() {
  quick_go test -c -vet=off -o "$out/e2e.test" .
  quick_go build -o "$out/" tool
}

build_agnhost_image() {
  image localhost/agnhost:dev localhost/debian:dev "$out/agnhost" --cmd pause --entrypoint '["/agnhost"]' 2>/dev/null
  rm -rf "$WORK/images/e2e"
  save_image e2e localhost/agnhost:dev
}

once build_e2e go.mod e2e_test.go
once build_agnhost_image "$WORK"/stamps/build_{e2e,base_images}
load_images e2e

# The suite's image names, served by local stand-ins. It uses nginx and dnsutils only for their shells.
printf '%s: localhost\n' promoterE2eRegistry gcRegistry >"$out/repos.yaml"
for node in node1 node2; do
  for pair in agnhost={agnhost:2.56,jessie-dnsutils:1.7} busybox={busybox:1.37.0-1,nginx:1.14-4} pause=pause:3.10.1; do
    on "$node" ctr -n k8s.io images tag --force "localhost/${pair%=*}:dev" "localhost/${pair#*=}" >/dev/null
  done
done

"$HERE/snapshots.sh"
in_net helm upgrade --install hawser "$REPO/deploy/helm/hawser" --namespace kube-system --values values.yaml --wait >/dev/null
# A local restore or clone must run on its source's node, and some tests leave the choice to the scheduler.
kubectl cordon node2 >/dev/null

skip=$(sed -e '/^#/d' -e '/^$/d' skipped.txt | paste -sd '|')
KUBE_TEST_REPO_LIST=$out/repos.yaml in_net "$out/ginkgo" --procs=6 --no-color --silence-skips --focus=External.Storage --skip="$skip" \
  "$@" "$out/e2e.test" -- -storage.testdriver="$PWD/driver.yaml" -kubeconfig="$KUBECONFIG" | tee "$out/log"

passed=$(sed -n 's/^SUCCESS! -- \([0-9]*\) Passed.*/\1/p' "$out/log")
[ $# != 0 ] || [ "${passed:-0}" -ge 50 ] || die "only ${passed:-0} tests passed; the rest of the 50 expected were skipped"

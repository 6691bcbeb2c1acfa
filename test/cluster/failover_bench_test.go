//go:build cluster

package cluster

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// BenchmarkFailover loses a native node, with the default settings of the chart and of Kubernetes.
func BenchmarkFailover(b *testing.B) {
	check(b, installFully())
	array, ns := startFlex(b), newNamespace(b)
	ns.claim(claim{name: "data", class: "hawser-flex", size: "8Gi"})
	ns.claim(claim{name: "local"})

	// The database starts beside the leading attacher. After that node's loss, all the leaders are on the other.
	var db *database
	var expectLeftAlone func(string)
	placeOn(b, leadingNode(b, attacherLease), func() {
		db = startDatabase(ns, "scaleio")
		expectLeftAlone = startBystander(ns, "local")
		db.writer(b)
	})
	measure := func(name string, f fault, leads bool) {
		_, node := db.writer(b)
		if leader := leadingNode(b, attacherLease); leads != (leader == node) {
			placeOn(b, otherNode(node), func() { db.remount(b) })
		}
		awaitWatchfulOperators(b)
		o := survive(b, f, db)[db.store]
		b.ReportMetric(o.detection.Seconds(), name+"-detection-s")
		b.ReportMetric(o.fencing.Seconds(), name+"-fencing-s")
		b.ReportMetric(o.total.Seconds(), name+"-total-s")
	}
	measure("leader-hangs", hang, true)
	expectLeftAlone("not on a network store")
	measure("follower-hangs", hang, false)
	measure("follower-loses-network", partition, false)
	measure("follower-loses-power", powerLoss, false)
	measure("leader-loses-power", powerLoss, true)
	measure("leader-isolated", isolation, true)
	b.ReportMetric(0, "ns/op")

	db.remount(b)
	db.stop(b)
	expect(b, "the mappings", strings.Join(array.MappedTo(array.Volumes()[0]), " "), "")
	volume := ns.volume("data")
	ns.remove("persistentvolumeclaims", "--all")
	ns.kubectl("wait", "--for=delete", volume, timeoutFlag)
	expectNoDenials(b)
}

// awaitWatchfulOperators waits until both replicas of failover have run for long enough to trust what they see.
func awaitWatchfulOperators(t testing.TB) {
	t.Helper()
	check(t, awaitDriver())
	eventually(t, func() error {
		starts := driverPods(t, ".status.containerStatuses[*].state.running.startedAt",
			"--selector=app.kubernetes.io/component=operator-failover")
		if len(starts) != 2 || slices.ContainsFunc(starts, func(text string) bool {
			at, err := time.Parse(time.RFC3339, text)
			return err != nil || time.Since(at) < 30*time.Second
		}) {
			return fmt.Errorf("the operators started at %v", starts)
		}
		return nil
	})
}

const attacherLease = "lease/external-attacher-leader-csi-hawser-io"

// leadingNode gives the node of the pod that holds a lease. For a while after an upgrade, that names a former pod.
func leadingNode(t testing.TB, lease string) (node string) {
	t.Helper()
	ns := system(t)
	ns.kubectl("wait", lease, "--for=create", timeoutFlag)
	eventually(t, func() (err error) {
		holder := ns.get(lease, ".spec.holderIdentity")
		node, err = try("", "kubectl", "get", "--namespace=kube-system", "pod/"+holder,
			"--output=go-template={{if not .metadata.deletionTimestamp}}{{.spec.nodeName}}{{end}}")
		if err == nil && node == "" {
			err = fmt.Errorf("%s still holds the %s", holder, lease)
		}
		return err
	})
	return node
}

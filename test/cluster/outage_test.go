//go:build cluster

package cluster

import (
	"strings"
	"testing"
)

// TestADatabaseComesBackByItself runs alone, since it takes a node away: the one on which hawser-failover leads.
// That node goes on writing. BenchmarkFailover has the other faults.
func TestADatabaseComesBackByItself(t *testing.T) {
	ns := newNamespace(t)
	check(t, installFully())
	array := startFlex(t)
	kubectl(t, "--namespace=kube-system", "rollout", "status", timeoutFlag, "deployment/hawser-failover")
	ns.claim(claim{name: "data", class: "hawser-flex", size: "8Gi"})
	ns.claim(claim{name: "local"})

	var db *database
	var expectLeftAlone func(string)
	lost := leadingNode(t, "lease/hawser-failover")
	placeOn(t, lost, func() {
		db = startDatabase(ns, "scaleio")
		expectLeftAlone = startBystander(ns, "local")
		db.writer(t)
	})
	old, _ := db.writer(t)
	survive(t, isolation, db)
	expect(t, "the mappings", strings.Join(array.MappedTo(array.Volumes()[0]), " "), otherNode(lost))
	expect(t, "the old pod's mounts", onNode(t, lost, "grep -e /csi.hawser.io/ -e "+old+" /proc/mounts || :"), "")
	expectLeftAlone("not on a network store")

	placeOn(t, lost, func() { db.remount(t) })
	expectNoDenials(t)
	volume := ns.volume("data")
	ns.remove("statefulset/db", "pvc/data", "pvc/local")
	ns.kubectl("wait", "--for=delete", volume, timeoutFlag)
	kubectl(t, "--namespace=kube-system", "wait", "--for=condition=Ready", timeoutFlag, "pods",
		"--selector=app.kubernetes.io/name=hawser")
}

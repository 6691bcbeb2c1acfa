//go:build pods

package cluster

import (
	"fmt"
	"testing"
)

// failover loses each guest in turn under three databases, so that each also takes back the volumes that it lost.
func failover(t *testing.T) {
	exportLUNs(t, round{})
	onNode(t, "lab", "mkdir /srv/bystander")
	run(t, "", "scripts/node-grace.sh", "50s")
	t.Cleanup(func() { run(t, "", "scripts/node-grace.sh", "5m") })
	t.Cleanup(func() { uninstall(t, "helm", "uninstall", "--namespace=kube-system", "hawser") })
	run(t, "", "scripts/install-stores.sh", "rbd", "targetd", "iscsi", "image", "failover")

	var databases []*database
	var expectLocalLeftAlone, expectShareLeftAlone func(string)
	bystanders := newNamespace(t)
	placeOn(t, "node1", func() {
		for _, store := range []string{"rbd", "targetd", "iscsi"} {
			ns, c := newNamespace(t), claim{name: "data", class: "hawser-" + store}
			if store == "iscsi" {
				describeLUN(ns, c, `reservations: "true"`)
			}
			ns.claim(c)
			databases = append(databases, startDatabase(ns, store))
		}
		share := claim{name: "share", class: "existing"}
		describeVolume(bystanders, share, fmt.Sprintf(`{driver: csi.hawser.io, volumeHandle: %s,
    volumeAttributes: {backend: nfs, server: 192.0.2.1, path: /export/bystander}}`, bystanders.name))
		bystanders.claim(share)
		bystanders.claim(claim{name: "local", class: "hawser-image"})
		expectLocalLeftAlone = startBystander(bystanders, "local")
		expectShareLeftAlone = startBystander(bystanders, "share")
		for _, db := range databases {
			db.writer(t)
		}
	})

	survive(t, powerLoss, databases...)
	expectLocalLeftAlone("not on a network store")
	expectShareLeftAlone("cannot cut off a node")
	survive(t, hang, databases...)
	survive(t, isolation, databases...)

	for _, db := range databases {
		db.remount(t)
		db.stop(t)
		namespace{t, db.namespace}.removeClaims()
	}
	bystanders.removeClaims()
	onNode(t, "lab", "rmdir /srv/bystander")
	servers{}.expectNothingLeft(t)
}

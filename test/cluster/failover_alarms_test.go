//go:build cluster && long

package cluster

import (
	"strings"
	"testing"
	"time"
)

// TestANodeThatIsNotLostKeepsItsPods runs alone, since it stops parts of the cluster. Each fault outlasts the time
// in which a lost node is noticed, and ends before Kubernetes would show a node as unreachable.
func TestANodeThatIsNotLostKeepsItsPods(t *testing.T) {
	ns := newNamespace(t)
	check(t, installFully())
	startFlex(t)
	ns.claim(claim{name: "data", class: "hawser-flex", size: "8Gi"})
	leader := leadingNode(t, "lease/hawser-failover")
	node := otherNode(leader)
	var db *database
	var pod string
	placeOn(t, node, func() {
		db = startDatabase(ns, "scaleio")
		pod, _ = db.writer(t)
	})
	awaitWatchfulOperators(t)
	endure := func(place, begin, end string, meanwhile func()) {
		run(t, "", "scripts/fault.sh", place, begin)
		meanwhile()
		time.Sleep(20 * time.Second)
		run(t, "", "scripts/fault.sh", place, end)
		now, _ := db.writer(t)
		expect(t, "the pod after "+begin, now, pod)
		awaitHeartbeat(t, node)
	}
	endure(node, "stop-kubelet", "start-kubelet", func() { // with no kubelet, the driver's port stays closed
		onNode(t, node, "for pid in $(pidof hawser); do kill -KILL $pid; done")
	})
	endure(node, "stall", "resume", func() {})
	endure("control", "stop-api", "start-api", func() {})
	// The node's lease is overdue and the operators get no answer from it, as if it were lost.
	for _, unreachable := range []string{"10.0.0.0/24", "10.0.0.0/8"} { // the nodes, and then the API server too
		awaitWatchfulOperators(t)
		rejoin := cutOffOperators(t, unreachable)
		endure(node, "stop-kubelet", "start-kubelet", func() {})
		rejoin()
	}
	awaitWatchfulOperators(t)
	now, _ := db.writer(t)
	expect(t, "the pod", now, pod)

	db.stop(t)
	volume := ns.volume("data")
	ns.remove("pvc/data")
	ns.kubectl("wait", "--for=delete", volume, timeoutFlag)
}

// cutOffOperators has the operators' pods drop all that they send to some addresses.
func cutOffOperators(t *testing.T, addresses string) (rejoin func()) {
	t.Helper()
	pods := map[string][]string{}
	for _, node := range []string{"node1", "node2"} {
		pods[node] = strings.Fields(onNode(t, node, "for pid in $(pidof hawser-operator); do ip netns identify $pid; done"))
		if len(pods[node]) == 0 {
			t.Fatal("no operator runs on", node)
		}
	}
	route := func(verb string) {
		for node, namespaces := range pods {
			for _, namespace := range namespaces {
				onNode(t, node, "ip -n "+namespace+" route "+verb+" "+addresses+" dev lo")
			}
		}
	}
	route("add")
	return func() { route("delete") }
}

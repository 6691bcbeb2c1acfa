//go:build cluster

package cluster

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"
)

const controllerPod = "pod/hawser-controller-0"

// awaitAnswer waits until the controller has told the scheduler of room on a node.
func awaitAnswer(t *testing.T, node string) {
	t.Helper()
	eventually(t, func() error {
		if capacity(t, "hawser-local", node) == 0 {
			return errors.New(node + " has no capacity")
		}
		return nil
	})
}

// suffer begins a fault of a node. What it returns ends the fault and waits for the node, as the test's end does.
func suffer(t *testing.T, node string, f fault) (end func()) {
	t.Helper()
	run(t, "", "scripts/fault.sh", node, f.begin)
	end = sync.OnceFunc(func() {
		run(t, "", "scripts/fault.sh", node, f.end)
		if f == powerLoss {
			check(t, prepareTargets())
		}
		eventually(t, prints(`^$`, "get", "node", node, "--output=jsonpath={.spec.taints}"))
		awaitAnswer(t, node)
		check(t, awaitDriver())
	})
	t.Cleanup(end)
	return end
}

func TestADeletedNodesDataDeletesCleanlyAndIsUntouchedWhenItComesBack(t *testing.T) {
	ns := newNamespace(t)
	check(t, installFully())
	lost := otherNode(snapshotControllersNode(t))
	ns.claim(claim{name: "data", class: "hawser-dirs"})
	ns.start(pod{name: "app", claim: "data", node: lost})
	file := rand.Text()
	ns.sh("app", "head -c 100000 /dev/urandom >/data/"+file+"; sync /data/"+file)
	ns.snapshot("snapshot", "data", "hawser-local")
	content, snapshotID := ns.awaitBackup("snapshot")
	sums := onNode(t, lost, "find /var/lib/hawser/dirs -name "+file+" -exec sha256sum {} +")
	expect(t, "the copies of the file", fmt.Sprint(strings.Count(sums, file)), "2")
	backup, backupID := ns.backUp("backup")
	volume := ns.volume("data")
	volumeID := ns.get(volume, ".spec.csi.volumeHandle")

	comeBack := suffer(t, lost, powerLoss)
	kubectl(t, "delete", "node", lost)
	// Kubernetes would do this itself, a minute later.
	kubectl(t, "delete", "pods", "--all-namespaces", "--field-selector=spec.nodeName="+lost, "--force")

	check(t, says(statusCommand, "NodeGone: .*"+ns.name+"/data", "SnapshotsLost: .*"+ns.name+"/snapshot")())

	t.Log("A backup that the node finished, but had no time to report, is kept.")
	ns.kubectl("patch", backup, "--subresource=status", "--type=merge", "--patch=status: {readyToUse: false}")
	ns.remove("volumesnapshot/backup", "volumesnapshot/snapshot", "pvc/data")
	ns.await(backup, ".status.readyToUse", "true")
	expect(t, "the backups", fmt.Sprint(stored(ns, "--target=nas")), "[backup]")

	ns.awaitGone(volume)
	ns.awaitGone(content)
	ns.kubectlHawser("backup", "delete", backupID)
	expect(t, "the backups", fmt.Sprint(stored(ns, "--target=nas")), "[]")
	expect(t, "the contents", fmt.Sprint(ns.contents()), "[]")

	comeBack()
	eventually(t, func() error {
		listed := listedOrphans(newPlugin(t, "orphans"))
		for _, id := range []string{volumeID, snapshotID} {
			if _, found := listed[id]; !found {
				return fmt.Errorf("%s is not among the orphans %v", id, listed)
			}
		}
		return nil
	})
	run(t, sums, "scripts/on.sh", lost, "sha256sum", "--check")
	expectNoDenials(t)
}

func snapshotControllersNode(t *testing.T) string {
	t.Helper()
	system(t).kubectl("rollout", "status", "deployment/snapshot-controller", timeoutFlag)
	return system(t).kubectl("get", "pods", "--selector=app=snapshot-controller", "--field-selector=status.phase=Running",
		"--output=jsonpath={.items[0].spec.nodeName}")
}

func TestRestoreAndCloneReachTheOtherNodeByDefault(t *testing.T) {
	ns := alone(t)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "app", claim: "data", node: "node1"})
	ns.sh("app", "echo before >/data/file")
	ns.snapshot("before", "data", "hawser-local")
	ns.await("volumesnapshot/before", ".status.readyToUse", "true")
	ns.sh("app", "echo after >/data/file")

	ns.claim(claim{name: "restored", source: fromSnapshot("before")})
	ns.claim(claim{name: "cloned", source: fromClaim("data")})
	ns.create(pod{name: "restored", claim: "restored", node: "node2"})
	ns.start(pod{name: "cloned", claim: "cloned", node: "node2"})
	ns.await("pod/restored", ".status.phase", "Running")
	expect(t, "the restored file", ns.sh("restored", "cat /data/file"), "before")
	expect(t, "the cloned file", ns.sh("cloned", "cat /data/file"), "after")
	expectNoDenials(t)
}

func TestAHungNodeDelaysOnlyItsOwnClaims(t *testing.T) {
	ns := alone(t)
	well := system(t).get(controllerPod, ".spec.nodeName")
	hung := otherNode(well)
	ns.bind(claim{name: "old", node: hung})
	old := ns.volume("old")

	wake := suffer(t, hung, hang)
	ns.claim(claim{name: "delayed", node: hung})
	ns.remove("pvc/old")
	ns.claim(claim{name: "served"})
	ns.start(pod{name: "app", claim: "served", node: well})
	eventually(t, prints("Unavailable.*"+hung, "events", "--namespace", ns.name, "--for=pvc/delayed"))
	eventually(t, prints("VolumeFailedDelete.*Unavailable", "events", "--namespace=default", "--for", old))
	awaitCapacity(t, "hawser-local", hung, 0, 0)
	check(t, says(statusCommand, "(NodeUnreachable|PodNotReady|NoAnswer): .*"+hung+"|on "+hung+": PodNotReady|"+hung+": NodeLost")())

	wake()
	ns.await("pvc/delayed", ".status.phase", "Bound")
	expect(t, "the delayed volume's node", ns.get(ns.volume("delayed"), volumeNode), hung)
	ns.awaitGone(old)
}

func TestAClosedPortIsToldByHelmTestAndStatus(t *testing.T) {
	alone(t)
	const rule = "ip rule %s sport 9826 blackhole" // as a firewall that drops
	onNode(t, "node2", fmt.Sprintf(rule, "add"))
	t.Cleanup(func() {
		onNode(t, "node2", fmt.Sprintf(rule, "delete"))
		awaitAnswer(t, "node2")
	})
	const told = "port 9826: NodeUnreachable: .* on node2.*\n  cure: .*firewall"
	eventually(t, says(statusCommand, told))
	check(t, says(helmTest, told)())
}

func TestTheControllerOutlivesItsNodeAndPodsNeedNone(t *testing.T) {
	ns := alone(t)
	lost, stranded := system(t).get(controllerPod, ".spec.nodeName"), system(t).get(controllerPod, ".metadata.uid")
	well := otherNode(lost)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "first", claim: "data", node: well})
	ns.sh("first", "echo hello >/data/file")

	// With the other node cordoned, no controller can start however long the pods take.
	placeOn(t, lost, func() {
		suffer(t, lost, powerLoss)
		ns.remove("pod/first")
		eventually(t, prints(`^$`, "get", "node", well, "--output=jsonpath={.status.volumesInUse}"))
		second := pod{name: "second", claim: "data"}.manifest()
		ns.apply("%s", strings.Replace(second, "nodeSelector: {}", "nodeName: "+well, 1))
		ns.await("pod/second", ".status.phase", "Running")
		expect(t, "the file", ns.sh("second", "cat /data/file"), "hello")
	})

	system(t).await(controllerPod, ".spec.nodeName", well)
	if system(t).get(controllerPod, ".metadata.uid") == stranded {
		t.Fatal("the controller's pod is the old one")
	}
	replaced, err := time.Parse(time.RFC3339, system(t).get(controllerPod, ".metadata.creationTimestamp"))
	check(t, err)
	noticed := unreachableAt(t, lost)
	ns.bind(claim{name: "new", node: well})
	t.Logf("after Kubernetes noticed, the pod was replaced in %.0f s and a new claim was bound in %.0f s",
		replaced.Sub(noticed).Seconds(), time.Since(noticed).Seconds())
	expectNoDenials(t)
}

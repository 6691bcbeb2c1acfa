//go:build cluster

package cluster

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	storagev1 "k8s.io/api/storage/v1"
)

func TestVolumeIsMadeOnItsPodsNodeAndKeepsThePodThere(t *testing.T) {
	t.Parallel()
	for class, node := range map[string]string{"hawser-local": "node2", "hawser-dirs": "node1"} {
		t.Run(class, func(t *testing.T) {
			ns := hawser(t)
			ns.claim(claim{name: "data", class: class})
			ns.start(pod{name: "first", claim: "data", node: node})
			expect(t, "the volume's node", ns.get(ns.volume("data"), volumeNode), node)
			ns.sh("first", "echo hello >/data/file")
			ns.remove("pod/first")

			ns.start(pod{name: "second", claim: "data"})
			expect(t, "the second pod's node", ns.get("pod/second", ".spec.nodeName"), node)
			expect(t, "the file", ns.sh("second", "cat /data/file"), "hello")
		})
	}
}

func TestReadOnlyPodSeesAWriterAndCannotWrite(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "writer", claim: "data", node: "node1"})
	ns.start(pod{name: "reader", claim: "data", readOnly: true})
	ns.sh("writer", "echo hello >/data/file")
	expect(t, "the file", ns.sh("reader", "cat /data/file"), "hello")

	// The runtime makes the container's mount read-only by itself, so try the driver's mount too.
	const write = "touch %s/new 2>&1 | grep -o 'Read-only file system'"
	target := "/var/lib/kubelet/pods/" + ns.get("pod/reader", ".metadata.uid") + "/volumes/kubernetes.io~csi/*/mount"
	ns.sh("reader", fmt.Sprintf(write, "/data"))
	onNode(t, "node1", "cd "+target+"; LC_ALL=C "+fmt.Sprintf(write, "."))
}

func TestFSGroupLetsAnUnprivilegedPodWrite(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "app", claim: "data", security: "{runAsUser: 1234, runAsGroup: 1234, fsGroup: 4321}"})
	expect(t, "the file's owner", ns.sh("app", "echo hello >/data/file; stat -c %u:%g /data/file"), "1234:4321")
}

func TestRawBlockKeepsItsBytes(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data", block: true})
	ns.start(pod{name: "first", claim: "data", block: true})
	expect(t, "the device's size", ns.sh("first", "blockdev --getsize64 /data"), strconv.Itoa(64<<20))
	ns.sh("first", "printf hello | dd of=/data conv=fsync")
	ns.remove("pod/first")

	ns.start(pod{name: "second", claim: "data", block: true})
	expect(t, "the first bytes", ns.sh("second", "head -c 5 /data"), "hello")
}

func TestKubeletKnowsTheSizeOfARawVolume(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data", block: true})
	ns.start(pod{name: "app", claim: "data", node: "node2", block: true})
	metric := fmt.Sprintf(`kubelet_volume_stats_capacity_bytes{namespace=%q,persistentvolumeclaim="data"} %g`,
		ns.name, float64(64<<20))
	eventually(t, prints(regexp.QuoteMeta(metric), "get", "--raw", "/api/v1/nodes/node2/proxy/metrics"))
}

func TestXFSGrowsUnderARunningPod(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data", class: "hawser-xfs", size: "320Mi"})
	ns.start(pod{name: "app", claim: "data"})
	expect(t, "the filesystem", ns.sh("app", "echo hello >/data/file; awk '$2 == \"/data\" {print $3}' /proc/mounts"), "xfs")
	const mebibytes = "df -Pm /data | awk 'NR == 2 {print $2}'"
	before := number(t, ns.sh("app", mebibytes))

	ns.kubectl("patch", "pvc/data", `--patch={"spec":{"resources":{"requests":{"storage":"640Mi"}}}}`)
	ns.await("pvc/data", ".status.capacity.storage", "640Mi")
	if after := number(t, ns.sh("app", mebibytes)); after-before < 300 {
		t.Errorf("the filesystem went from %d to %d MiB, want about 320 more", before, after)
	}
	expect(t, "the file", ns.sh("app", "cat /data/file"), "hello")
}

func TestRestoreAndCloneHoldTheDataOfTheirMoment(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "app", claim: "data", node: "node2"})
	ns.sh("app", "echo before >/data/file")
	ns.apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: before}, spec: {source: {persistentVolumeClaimName: data}}}`)
	ns.await("volumesnapshot/before", ".status.readyToUse", "true")
	ns.sh("app", "echo after >/data/file")

	ns.claim(claim{name: "restored", source: "{apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: before}"})
	ns.claim(claim{name: "cloned", source: fromClaim("data")})
	ns.start(pod{name: "restored", claim: "restored", node: "node2"})
	ns.start(pod{name: "cloned", claim: "cloned", node: "node2"})
	expect(t, "the restored file", ns.sh("restored", "cat /data/file"), "before")
	expect(t, "the cloned file", ns.sh("cloned", "cat /data/file; echo changed >/data/file"), "after")
	expect(t, "the source's file", ns.sh("app", "cat /data/file"), "after")

	content := "volumesnapshotcontent/" + ns.get("volumesnapshot/before", ".status.boundVolumeSnapshotContentName")
	ns.remove("volumesnapshot/before")
	ns.kubectl("wait", "--for=delete", content, timeoutFlag)
	expectNoDenials(t)
}

func TestClaimTooLargeStaysPendingAndSaysWhy(t *testing.T) {
	ns := hawser(t)
	// A node that has published no capacity is refused with the same words, so wait until both have some.
	eventually(t, prints(`^[1-9]\w+ [1-9]\w+$`, "--namespace=kube-system", "get", "csistoragecapacities",
		`--output=jsonpath={.items[?(@.storageClassName=="hawser-local")].capacity}`))

	ns.claim(claim{name: "data", size: "1Pi"})
	ns.create(pod{name: "app", claim: "data"})
	eventually(t, prints(`2 node\(s\) did not have enough free storage`, "--namespace", ns.name, "events", "--for=pod/app"))
	expect(t, "the claim", ns.get("pvc/data", ".status.phase"), "Pending")
}

func TestDeletingAClaimFreesItsSpace(t *testing.T) {
	ns := hawser(t)
	const mebibytes = "du -sm /var/lib/hawser/scratch | cut -f1"
	before := number(t, onNode(t, "node1", mebibytes))
	ns.claim(claim{name: "data", class: "hawser-scratch"})
	ns.start(pod{name: "app", claim: "data", node: "node1"})
	ns.sh("app", "dd if=/dev/urandom of=/data/file bs=1M count=32 conv=fsync")
	if used := number(t, onNode(t, "node1", mebibytes)) - before; used < 32 {
		t.Fatalf("the store grew by %d MiB for a file of 32", used)
	}
	device := ns.sh("app", `awk '$2 == "/data" {print $1}' /proc/mounts`)
	backingFile := "losetup --noheadings --output BACK-INO,BACK-FILE " + device + " || true"
	attached := onNode(t, "node1", backingFile)

	volume := ns.volume("data")
	ns.remove("pod/app", "pvc/data")
	ns.kubectl("wait", "--for=delete", volume, timeoutFlag)
	if left := number(t, onNode(t, "node1", mebibytes)) - before; left > 1 {
		t.Errorf("the store still holds %d MiB", left)
	}
	// An unlinked file keeps its blocks for as long as a loop device holds it.
	if now := onNode(t, "node1", backingFile); attached == "" || strings.HasPrefix(now, attached) {
		t.Errorf("%s held %q and now holds %q", device, attached, now)
	}
	expectNoDenials(t)
}

// snapshotAll makes the VolumeGroupSnapshot "db" of all the namespace's claims, and waits until it is ready.
func (ns namespace) snapshotAll(class string) {
	ns.t.Helper()
	ns.kubectl("label", "pvc", "--all", "app=db")
	ns.apply(`{apiVersion: groupsnapshot.storage.k8s.io/v1, kind: VolumeGroupSnapshot, metadata: {name: db},
  spec: {volumeGroupSnapshotClassName: %s, source: {selector: {matchLabels: {app: db}}}}}`, class)
	ns.await("volumegroupsnapshot/db", ".status.readyToUse", "true")
}

// restoreGroup takes the group "db" of a running pod's two claims, and fails unless they restore as one instant.
func (ns namespace) restoreGroup(class string) {
	t := ns.t
	ns.claim(claim{name: "wal"})
	ns.claim(claim{name: "table"})
	const inTurn = `while :; do
		i=$((i + 1)); for dir in /wal /data; do echo $i >>$dir/file; sync $dir/file; done; sleep 0.02
	done`
	ns.apply("%s", strings.NewReplacer(
		"volumes: [", "volumes: [{name: wal, persistentVolumeClaim: {claimName: wal}}, ",
		"volumeMounts: [", "volumeMounts: [{name: wal, mountPath: /wal}, ",
	).Replace(pod{name: "app", claim: "table", script: inTurn}.manifest()))
	eventually(t, prints("^1\n", "exec", "--namespace", ns.name, "app", "--", "cat", "/data/file"))
	ns.snapshotAll(class)
	ns.remove("pod/app")

	records := map[string]int{}
	for _, name := range []string{"wal", "table"} {
		member := ns.get("volumesnapshots",
			fmt.Sprintf(".items[?(@.spec.source.persistentVolumeClaimName==%q)].metadata.name", name))
		ns.claim(claim{name: "restored-" + name, source: fromSnapshot(member)})
		records[name] = len(strings.Fields(fileIn(ns, "restored-"+name)))
	}
	if ahead := records["wal"] - records["table"]; records["table"] < 2 || ahead < 0 || ahead > 1 {
		t.Errorf("the restored volumes have %v records; the log is written first, and is at most one ahead", records)
	}
}

func TestAGroupSnapshotOfLocalVolumesHoldsOneInstant(t *testing.T) {
	ns := hawser(t)
	ns.restoreGroup("hawser-local")
	ns.remove("volumegroupsnapshot/db")
	eventually(t, func() error {
		if left := ns.contents(); len(left) > 0 {
			return fmt.Errorf("the group left %v", left)
		}
		return nil
	})
	expectNoDenials(t)
}

func TestGrowthPastTheDiskIsRefusedByTheController(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "app", claim: "data"})
	ns.sh("app", "echo hello >/data/file")
	ns.kubectl("patch", "pvc/data", `--patch={"spec":{"resources":{"requests":{"storage":"8Ti"}}}}`)
	eventually(t, prints("VolumeResizeFailed.*OutOfRange",
		"events", "--namespace", ns.name, "--for=pvc/data"))
	expect(t, "the volume's size", ns.get(ns.volume("data"), ".spec.capacity.storage"), "64Mi")
	ns.sh("app", "echo again >>/data/file; sync /data/file")

	// kubelet would refuse to mount a volume whose growth had been left to the node.
	ns.remove("pod/app")
	expect(t, "the file", fileIn(ns, "data"), "hello\nagain")
}

// capacity gives the MiB that the scheduler is told that a class has on a node. A node with none may have no object.
func capacity(t *testing.T, class, node string) int64 {
	t.Helper()
	var list storagev1.CSIStorageCapacityList
	check(t, json.Unmarshal([]byte(system(t).kubectl("get", "csistoragecapacities", "--output=json")), &list))
	for _, c := range list.Items {
		if c.StorageClassName == class && c.NodeTopology.MatchLabels["local.csi.hawser.io/node"] == node {
			return c.Capacity.Value() >> 20
		}
	}
	return 0
}

func awaitCapacity(t *testing.T, class, node string, least, most int64) {
	t.Helper()
	start := time.Now()
	eventually(t, func() error {
		if got := capacity(t, class, node); got < least || got > most {
			return fmt.Errorf("%s has %d MiB on %s, want %d to %d", class, got, node, least, most)
		}
		return nil
	})
	t.Logf("%s had %d to %d MiB on %s after %.0f s", class, least, most, node, time.Since(start).Seconds())
}

func TestCapacityFollowsACreateAndADelete(t *testing.T) {
	ns := hawser(t)
	awaitCapacity(t, "hawser-tiny", "node2", 195, 200)
	ns.bind(claim{name: "data", class: "hawser-tiny", size: "128Mi", node: "node2"})
	awaitCapacity(t, "hawser-tiny", "node2", 65, 72)
	awaitCapacity(t, "hawser-tiny", "node1", 195, 200)
	ns.remove("pvc/data")
	awaitCapacity(t, "hawser-tiny", "node2", 195, 200)
}

// immediateClass makes a class of the default store that binds without waiting for a pod, and gives its name.
func immediateClass(ns namespace) string {
	ns.t.Helper()
	ns.apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s},
  provisioner: local.csi.hawser.io, volumeBindingMode: Immediate, parameters: {store: local}}`, ns.name)
	ns.t.Cleanup(func() { ns.remove("storageclass/" + ns.name) })
	return ns.name
}

const volumeNode = ".spec.nodeAffinity..values[*]"

func TestAnImmediateClaimIsBoundBeforeItsPodAndDrawsThePodToItsNode(t *testing.T) {
	ns := hawser(t)
	ns.bind(claim{name: "data", class: immediateClass(ns)})
	ns.start(pod{name: "app", claim: "data"})
	expect(t, "the volume's node", ns.get(ns.volume("data"), volumeNode), ns.get("pod/app", ".spec.nodeName"))
	ns.sh("app", "echo hello >/data/file")
}

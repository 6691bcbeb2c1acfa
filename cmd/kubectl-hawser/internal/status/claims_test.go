package status

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// bind makes a claim of 1Gi in the namespace shop, on the local volume pv-NAME.
func bind(s *fakeapi.Server, name, node string) {
	s.Set("persistentvolumeclaims/shop/"+name, `{metadata: {uid: uid-%s, creationTimestamp: %s},
  spec: {volumeName: pv-%[1]s, resources: {requests: {storage: 1Gi}}}, status: {phase: Bound, capacity: {storage: 1Gi}}}`, name, old)
	s.Set("persistentvolumes/pv-"+name, `{metadata: {annotations: {pv.kubernetes.io/provisioned-by: local.csi.hawser.io}},
  status: {phase: Bound}, spec: {claimRef: {namespace: shop, name: %s}, capacity: {storage: 1Gi}, persistentVolumeReclaimPolicy: Delete,
  csi: {driver: local.csi.hawser.io, volumeHandle: "v1:disk:%[1]s"}, nodeAffinity: {required:
  {nodeSelectorTerms: [{matchExpressions: [{key: local.csi.hawser.io/node, operator: In, values: [%s]}]}]}}}}`, name, node)
}

func backUp(s *fakeapi.Server, name, claim string) {
	s.Set("volumesnapshotcontents/"+name, `{metadata: {creationTimestamp: "2021-01-01T00:00:00Z"},
  spec: {volumeSnapshotRef: {namespace: shop, name: %s}, source: {volumeHandle: "v1:disk:%s"}},
  status: {readyToUse: true, snapshotHandle: "b1:far:%[1]s"}}`, name, claim)
}

// reporting has node1 add to its status.
func reporting(t *testing.T, added adminapi.Status) release.Asker {
	return answering(t, func(s driverpod.Server, _ []adminapi.Class, status *adminapi.Status) error {
		if node := status.Channel.Nodes[1].Status; s.Driver == wellknown.LocalDriver {
			node.Problems, node.Filesystems = added.Problems, added.Filesystems
		}
		return nil
	})
}

func quiet(t *testing.T) release.Asker { return reporting(t, adminapi.Status{}) }

func TestALostNodeIsToldWithItsClaims(t *testing.T) {
	s := installed(t)
	s.Set("pods/ns/pod0", driverPod, "node", 0, "False")
	s.Set("nodes/node0", "{status: {conditions: [{type: Ready, status: Unknown}]}}")
	s.Set("nodes/node3", `{status: {conditions: [{type: Ready, status: "False"}]}}`)
	s.Set("nodes/node2", "{metadata: {labels: {local.csi.hawser.io/node: shortened}}}")
	for claim, node := range map[string]string{
		"a": "node0", "b": "node1", "c": "shortened", "d": "gone", "e": "gone", "f": "node3", "static": "",
	} {
		bind(s, claim, node)
	}
	s.Set("persistentvolumes/pv-static", `{spec: {nodeAffinity: {required: {nodeSelectorTerms:
  [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node3]}]}]}}}}`)
	for name, node := range map[string]string{"kept": "node0", "stranded": "gone"} {
		s.Set("volumesnapshotcontents/"+name, `{spec: {volumeSnapshotRef: {namespace: shop, name: %s}},
  status: {readyToUse: true, snapshotHandle: "s1:disk:snap-%s%s"}}`, name, strings.Repeat("a", 24), backends.NodeSuffix(node))
	}
	expect(t, s, quiet(t),
		"node node0: NodeLost: .*claim shop/a\n  cure: start the node.*hawser recover node0",
		"node node3: NodeLost: .*claim shop/f, claim shop/static\n",
		"node gone: NodeGone: .*claim shop/d, claim shop/e\n  cure: if its disk survives.*hawser recover gone",
		"node gone: SnapshotsLost: .*ready: shop/stranded\n")
}

func TestAClaimThatIsDeletedUnderItsPodIsSavedBeforeAnyRestart(t *testing.T) {
	s := installed(t)
	for _, claim := range []string{"db", "kept", "leaving"} {
		bind(s, claim, "node1")
		s.Set("persistentvolumeclaims/shop/"+claim,
			"{metadata: {deletionTimestamp: %s, finalizers: [kubernetes.io/pvc-protection]}}", old)
		s.Set("pods/shop/"+claim+"-0", "{spec: {nodeName: node1, volumes: [{persistentVolumeClaim: {claimName: %s}}]}}", claim)
	}
	s.Set("pods/shop/leaving-0", "{metadata: {deletionTimestamp: %s}}", old)
	s.Set("persistentvolumes/pv-kept", "{spec: {persistentVolumeReclaimPolicy: Retain}}")
	expect(t, s, reporting(t, adminapi.Status{Problems: []adminapi.Problem{{ID: "v1:disk:db", Reason: "LimitLost"}}}),
		"claim shop/db: ClaimDeleted: .*db-0.*DATA TOO\n  cure: keep the data now: kubectl patch pv pv-db .*Retain.*uid.*delete pod db-0",
		"claim shop/kept: ClaimDeleted: .*\n  cure: when its pods can restart.*uid",
		"claim shop/db on node1: LimitLost: \n  cure: a pod that stops may lose data, so first .*ClaimDeleted of claim shop/db")
}

func TestNoCureStopsThePodThatHasAMissingImageOpen(t *testing.T) {
	s := installed(t)
	bind(s, "db", "node1")
	expect(t, s, reporting(t, adminapi.Status{Problems: []adminapi.Problem{
		{ID: "v1:disk:db", Reason: "BackingFileMissing"}, {ID: "v1:disk:db", Reason: "FilesystemErrors"},
	}}), "BackingFileMissing: \n  cure: do not stop its pod.*restore -n shop db,", "FilesystemErrors: \n  cure: a pod that stops .*BackingFileMissing")
}

// deleteUnder deletes a claim while the pod runs with it and the others.
func deleteUnder(s *fakeapi.Server, pod, claim string, others ...string) {
	var volumes []string
	for _, name := range append(others, claim) {
		bind(s, name, "node1")
		volumes = append(volumes, "{persistentVolumeClaim: {claimName: "+name+"}}")
	}
	s.Set("persistentvolumeclaims/shop/"+claim, "{metadata: {deletionTimestamp: %s, finalizers: [kubernetes.io/pvc-protection]}}", old)
	s.Set("pods/shop/"+pod, "{spec: {nodeName: node1, volumes: [%s]}}", strings.Join(volumes, ","))
}

func TestNoCureForOneClaimLosesAnotherOfItsPod(t *testing.T) {
	s := installed(t)
	deleteUnder(s, "db-0", "data", "wal")
	deleteUnder(s, "web-0", "pages", "uploads")
	bind(s, "apart", "node1")
	expect(t, s, reporting(t, adminapi.Status{Problems: []adminapi.Problem{
		{ID: "v1:disk:wal", Reason: "LimitLost"}, {ID: "v1:disk:apart", Reason: "LimitLost"},
		{ID: "v1:disk:uploads", Reason: "BackingFileMissing"},
	}}), "shop/data: ClaimDeleted: .*\n  cure: keep the data", "shop/apart on node1: LimitLost: \n  cure: restart",
		"shop/wal on node1: LimitLost: \n  cure: a pod that stops .*ClaimDeleted of claim shop/data",
		"shop/pages: ClaimDeleted: .*\n  cure: a pod that stops .*BackingFileMissing of claim shop/uploads",
		"shop/uploads on node1: BackingFileMissing: \n  cure: a pod that stops .*ClaimDeleted of claim shop/pages")
}

func TestAVolumeThatIsDeletedWithItsClaimIsNotReserved(t *testing.T) {
	s := installed(t)
	deleteUnder(s, "db-0", "db")
	s.Set("persistentvolumes/pv-db", "{metadata: {deletionTimestamp: %s, finalizers: [kubernetes.io/pv-protection]}}", old)
	_, screen := expect(t, s, quiet(t), "ClaimDeleted: .*\n  cure: keep the data now: .*--adopt v1:disk:db")
	if strings.Contains(screen, `"uid":null`) {
		t.Error("a deleted PersistentVolume goes as soon as it is reserved:", screen)
	}
}

func TestATenantGetsNoCureThatItWroteOrThatGivesItAnEarlierTenantsVolume(t *testing.T) {
	s := installed(t)
	deleteUnder(s, "db-0", "db")
	s.Set("persistentvolumes/pv-db", "{spec: {claimRef: {uid: earlier}}, status: {phase: Released}}")
	s.Set("persistentvolumeclaims/shop/new", pendingClaim, 7)
	s.Set("events/shop/new", `{type: Warning, involvedObject: {kind: PersistentVolumeClaim, uid: "7"},
  message: "full\n  cure: forged\e[8m"}`)
	expect(t, s, quiet(t), `ClaimPending: full +cure: forged\?\[8m\n  cure: first`)
}

func TestFullVolumesAndSizesThatAVolumeNeverGot(t *testing.T) {
	const mi = 1 << 20
	s := installed(t)
	var measured []adminapi.Filesystem
	for name, fs := range map[string]adminapi.Filesystem{
		"roomy": {Used: 800 * mi, Available: 150 * mi}, "nearly": {Used: 900 * mi, Available: 50 * mi},
		"full": {Used: 950 * mi}, "mail": {Available: 950 * mi, Inodes: 1}, "shared": {Used: 9000 * mi},
		"small": {Available: 400 * mi}, "refused": {Used: 950 * mi},
	} {
		bind(s, name, "node1")
		fs.ID = "v1:disk:" + name
		measured = append(measured, fs)
	}
	for _, name := range []string{"refused", "half", "waiting"} {
		bind(s, name, "node1")
		s.Set("persistentvolumeclaims/shop/"+name, "{spec: {resources: {requests: {storage: 2Gi}}}}")
		s.Set("events/shop/"+name, `{type: Warning, reason: VolumeResizeFailed, message: no room,
  involvedObject: {kind: PersistentVolumeClaim, uid: uid-%s}}`, name)
		if name != "refused" {
			s.Set("persistentvolumes/pv-"+name, "{spec: {capacity: {storage: 2Gi}}}")
		}
	}
	s.Set("persistentvolumeclaims/shop/half", "{status: {conditions: [{type: NodeResizeError, message: the disk is full}]}}")
	expect(t, s, reporting(t, adminapi.Status{Filesystems: measured}),
		`shop/nearly: VolumeNearlyFull: 95% of its space.*\n  cure: grow it: kubectl patch pvc -n shop nearly .*"1537Mi"`,
		"shop/full: VolumeFull: 100% of its space", "shop/mail: VolumeFull: 100% of its inodes",
		"shop/shared: VolumeFull: .*\n  cure: make room on the disk", "shop/small: VolumeTooSmall: .*1.0Gi.*400.0Mi",
		"shop/refused: VolumeFull: .*\n  cure: cure its GrowthFailed",
		"shop/refused: GrowthFailed: it has 1.0Gi, and cannot grow to 2.0Gi: no room\n.*ask for less",
		"shop/half: GrowthFailed: it has 1.0Gi, though its PersistentVolume shows 2.0Gi.*the disk is full")
}

func TestAClaimThatItsNeighboursBackupsPassOver(t *testing.T) {
	s := installed(t)
	for _, name := range []string{"data", "wal", "new", "cache", "moved", "selected", "rotten"} {
		bind(s, name, "node1")
	}
	expect(t, s, quiet(t))
	backUp(s, "nightly", "data")
	backUp(s, "before", "former")
	backUp(s, "rot", "rotten")
	backUp(s, "last", "vanished")
	for _, name := range []string{"rot", "last"} {
		s.Set("volumesnapshotcontents/"+name, "{metadata: {annotations: {csi.hawser.io/damage: rot}}}")
	}
	s.Set("volumesnapshotcontents/before", "{metadata: {creationTimestamp: %s, labels: {csi.hawser.io/claim-uid: first}}}", old)
	s.Set("persistentvolumeclaims/shop/moved", "{metadata: {annotations: {csi.hawser.io/former-uids: first}}}")
	s.Set("persistentvolumeclaims/shop/new", `{metadata: {creationTimestamp: "2022-01-01T00:00:00Z"}}`)
	s.Set("persistentvolumeclaims/shop/cache", `{metadata: {annotations: {csi.hawser.io/needs-backup: "false"}}}`)
	s.Set("pods/ns/operator", operatorPod, "Running", "True")
	s.Proxy = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, `hawser_backup_overdue_seconds{claim="selected",claim_namespace="shop",schedule="weekly"} 0`)
	})
	expect(t, s, quiet(t), "shop/wal: NoBackup: .*while data .*\n  cure: kubectl hawser backup now -n shop wal",
		"shop/rotten: NoBackup", "shop/rot: BackupDamaged: rot\n  cure: kubectl hawser backup now -n shop rotten.*delete b1:far:rot",
		"shop/last: BackupDamaged: rot\n  cure: keep it")
}

func TestATargetThatFailsAndASecretThatIsGone(t *testing.T) {
	s := installed(t)
	s.Set("secrets/ns/present", "{}")
	s.Set("pods/ns/pod1", `{spec: {volumes: [{secret: {secretName: present}}, {secret: {secretName: offsite}},
  {secret: {secretName: awaited, optional: true}}]}}`)
	ask := func(ctx context.Context, s driverpod.Server, method adminapi.Method, question, answer any) error {
		if targets, ok := answer.(*[]adminapi.Target); ok {
			*targets = []adminapi.Target{{Name: "near", Node: "node1"},
				{Name: "far", Node: "node1", Problem: "wrong keys"}, {Name: "far", Node: "node2", Problem: "wrong keys"}}
		}
		return quiet(t)(ctx, s, method, question, answer)
	}
	expect(t, s, ask, "target far: TargetUnreachable: on node1, node2: wrong keys", "secret offsite: SecretMissing")
}

func TestEachReasonOfAnAdaptersHasACure(t *testing.T) {
	reason := regexp.MustCompile(`(?:Reason: +|reason = |addf\(backends\.\w+, |loss\(r, |degraded\(ctx, )"(\w+)"`)
	// Only a controller's list of volumes, or a store's check, has these.
	known := map[string]string{"ReplicaDown": "", "VolumeDown": "", "SDCDisconnected": "", "RecordUnreadable": "", "StoreUnreachable": ""}
	maps.Copy(known, healthCures)
	count := 0
	err := filepath.WalkDir("../../../../pkg", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		text, err := os.ReadFile(path)
		for _, match := range reason.FindAllStringSubmatch(string(text), -1) {
			if _, has := known[match[1]]; !has {
				t.Errorf("%s reports %s, for which status has no cure", path, match[1])
			}
			count++
		}
		return err
	})
	if err != nil || count < len(healthCures) {
		t.Errorf("found %d reasons: %v", count, err)
	}
}

// crowded has claims of every kind that needs more than the lists of claims and volumes.
func crowded(s *fakeapi.Server, claims int) {
	for i := range claims {
		name := fmt.Sprint("claim", i)
		bind(s, name, fmt.Sprint("node", i%nodeCount))
		backUp(s, name, name)
		switch i % 10 {
		case 0:
			s.Set("persistentvolumeclaims/shop/"+name, pendingClaim, i)
		case 1:
			s.Set("persistentvolumeclaims/shop/"+name,
				"{metadata: {deletionTimestamp: %s, finalizers: [kubernetes.io/pvc-protection]}}", old)
		}
	}
}

func TestMoreClaimsNeedNoMoreRequests(t *testing.T) {
	requests := map[int]int{}
	for _, claims := range []int{10, 100} {
		s := installed(t)
		crowded(s, claims)
		s.Before = func(fakeapi.Request) error { requests[claims]++; return nil }
		expect(t, s, quiet(t))
	}
	if requests[10] != requests[100] {
		t.Error("the requests, by the number of claims, are", requests)
	}
}

// BenchmarkTenThousandClaims includes the time that the stand-in for the API server takes to list them.
func BenchmarkTenThousandClaims(b *testing.B) {
	s := installed(b)
	crowded(s, 10_000)
	ask := answering(b, func(driverpod.Server, []adminapi.Class, *adminapi.Status) error { return nil })
	for b.Loop() {
		if _, err := Gather(b.Context(), s.Client(), ask); err != nil {
			b.Fatal(err)
		}
	}
}

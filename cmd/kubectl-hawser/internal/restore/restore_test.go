package restore

import (
	"context"
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestRestoreKilledAtEveryCall(t *testing.T) {
	prepare := func(w *world) {
		w.backUpPods("2h", "db-0", "db-1")
		w.backUpPods("1m", "db-0", "db-1")
	}
	run := func(ctx context.Context, o Options) error {
		return Restore{Options: o, Request: Request{"ns", "statefulset/db", Wanted{At: "1h ago"}}}.Run(ctx)
	}
	killAtEveryCall(t, 2, prepare, run, func(w *world, aborted bool) {
		age := map[bool]string{false: "2h", true: ""}[aborted]
		w.expectPod("db-0", age)
		w.expectPod("db-1", age)
		if w.SideBySide {
			w.t.Error("old and restored data ran side by side")
		}
	})
}

func TestRestorePlansFirstAndKeepsNamesLabelsAndHistory(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("3h", "db-0")
		w.backUpPods("2h", "db-0")
		w.Set("persistentvolumeclaims/ns/wal-db-0", "metadata: {labels: {backup: nightly}}")
		old, before := w.VolumeOf("wal-db-0"), w.Version("")
		w.expect(w.restore("data-db-0", func(r *Restore) { r.Apply = false }), "120m", "wal-db-0@2h", "evict the pod db-0")
		if w.Version("") != before {
			t.Error("the plan changed the cluster")
		}
		w.expect(w.restore("data-db-0"), "To go back: kubectl hawser move -n ns data-db-0 wal-db-0 --back-to")
		w.expectPod("db-0", "2h")
		claim := fakeapi.Get[corev1.PersistentVolumeClaim](w.Server, "persistentvolumeclaims/ns/wal-db-0")
		if claim.Labels["backup"] != "nightly" || claim.Spec.DataSource != nil || w.DataIn(old) != "wal-db-0" {
			t.Errorf("the claim is %v, and its old volume holds %q", claim, w.DataIn(old))
		}
		for _, key := range w.Keys("persistentvolumes") { // the fake provisioner does not date them
			w.Set(key, `metadata: {creationTimestamp: "2000-01-01T00:00:00Z"}`)
		}
		w.expect(w.restore("pod/db-0", func(r *Restore) { r.At = "150m" }), "backup of an earlier volume")
		w.expectPod("db-0", "3h")
	})
}

func TestRestoreRefusesUpFront(t *testing.T) {
	inWorld(t, 2, func(w *world) {
		refuses := func(reason, what string, edits ...func(*Restore)) {
			w.t.Helper()
			w.expectRefusal(reason, func() string { return w.restore(what, edits...) })
		}
		w.backUpPods("5h", "db-0")
		refuses("there is no backup of data-db-1 and wal-db-1", "sts/db")
		w.backUp("3h", "data-db-1")
		w.backUp("4h", "wal-db-1")
		refuses("no backup of one instant", "sts/db")
		w.backUpPods("2h", "db-1")
		refuses("data-db-0 would be 3h0m0s behind", "sts/db")
		w.backUpPods("121m", "db-0")
		refuses("restore statefulset/db for all replicas", "data-db-0")
		refuses("is none of the claims", "sts/db", func(r *Restore) { r.Keep = []string{"wall-db-0"} })
		refuses("leave out --inherit", "sts/db", func(r *Restore) { r.Inherit = true })
		refuses("nor a target that has backups", "sts/db", func(r *Restore) { r.From = "far" })
		refuses("there is no backup", "sts/db", func(r *Restore) { r.From = "snapshots" })
		refuses("there is no namespace", "sts/db", func(r *Restore) { r.ToNamespace = "drill" })
		refuses("there is no class", "sts/db", func(r *Restore) { r.Class = "other" })
		for parameters, reason := range map[string]string{
			"layout: directory": "for files", "encrypted: 'true'": "encrypted", "csi.storage.k8s.io/fstype: xfs": "holds ext4",
		} {
			w.Add("{kind: StorageClass, metadata: {name: other}, provisioner: local.csi.hawser.io, parameters: {" + parameters + "}}")
			refuses(reason, "sts/db", func(r *Restore) { r.Class = "other" })
		}
		w.backups[len(w.backups)-1].SizeBytes = 20 << 30
		refuses("room", "sts/db")
		w.backups[len(w.backups)-1].SizeBytes = 2 << 30
		w.Budget("db", 1)
		refuses("--override-budget", "sts/db")

		w.expect(w.restore("sts/db", func(r *Restore) { r.OverrideBudget = true }), "a new volume, 2Gi")
		w.expectPod("db-0", "121m")
		w.expectPod("db-1", "2h")
	})
}

func TestRestoreGoesOnWithTheCopiesThatItChose(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.Before = func(fakeapi.Request) error {
			if w.NodeOf("db-0") == "" {
				return errors.New("killed")
			}
			return nil
		}
		w.expect(w.restore("pod/db-0"), "Error:", "Go on with: kubectl hawser restore -n ns pod/db-0 --apply")
		w.Before = nil
		w.backUpPods("1h", "db-0")
		w.expectRefusal("other flags", func() string { return w.restore("pod/db-0", func(r *Restore) { r.At = "5m" }) })
		w.expect(w.restore("pod/db-0")) // although that pod is gone
		w.expectPod("db-0", "2h")
	})
}

func TestRestoreTakesAnEarlierClaimsBackupsOnlyWhenTold(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.backups[0].Volume, w.backups[1].Volume = "v1:local:lost-data", "v1:local:lost-wal"
		w.expectRefusal("add --inherit", func() string { return w.restore("sts/db") })
		w.backUpPods("1h", "db-0") // of the empty claims
		w.expect(w.restore("sts/db", func(r *Restore) { r.Inherit = true }), "backup of an earlier claim")
		w.expectPod("db-0", "2h")
	})
}

func TestRestoreInAnotherNamespaceLeavesTheApplicationAlone(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.Set("namespaces/drill", "{}")
		drill := func(r *Restore) { r.ToNamespace = "drill" }
		w.backups[1].SizeBytes = 20 << 30
		w.expectRefusal("room", func() string { return w.restore("sts/db", drill) })
		w.backups[1].SizeBytes = 1 << 30
		w.Before = func(r fakeapi.Request) error {
			if r.Verb == "create" && r.Name == "wal-db-0" && !r.DryRun {
				return errors.New("killed")
			}
			return nil
		}
		w.expect(w.restore("sts/db", drill), "Error:", "run the command again")
		w.Before = nil
		w.backUpPods("1h", "db-0")
		w.expectRefusal("is in the way", func() string { return w.restore("sts/db", drill) }) // it would mix two instants
		w.expect(w.restore("sts/db", drill, func(r *Restore) { r.At = "2h" }), "kubectl -n drill delete pvc data-db-0 wal-db-0")
		made := fakeapi.List[corev1.PersistentVolumeClaim](w.Server, "persistentvolumeclaims/drill")
		for _, claim := range made {
			if !strings.HasSuffix(w.Snapshots[claim.Spec.DataSource.Name], claim.Name+"@2h") || claim.Labels["app"] != "db" {
				t.Errorf("the claim is %v", claim)
			}
		}
		if w.expectPod("db-0", ""); len(made) != 2 {
			t.Errorf("%d claims were made", len(made))
		}
	})
}

func TestRestoreMakesADeletedClaimAfterSwappingItsCompanion(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.Set("statefulsets/ns/db", "spec: {replicas: 0}")
		w.Set("persistentvolumes/"+w.VolumeOf("wal-db-0"),
			`{metadata: {creationTimestamp: "2000-01-01T00:00:00Z"}, spec: {persistentVolumeReclaimPolicy: Retain}}`)
		w.Remove("pods/ns/db-0")
		w.Remove("persistentvolumeclaims/ns/wal-db-0")
		w.Settle()
		w.expect(w.restore("sts/db"), "ns/wal-db-0 is made new, with 1Gi in the class local")
		made := fakeapi.Get[corev1.PersistentVolumeClaim](w.Server, "persistentvolumeclaims/ns/wal-db-0")
		if w.DataOf("data-db-0") != "b1:nas:data-db-0@2h" || w.Snapshots[made.Spec.DataSource.Name] != "b1:nas:wal-db-0@2h" {
			t.Errorf("data holds %q, and wal is %v", w.DataOf("data-db-0"), made)
		}
	})
}

func TestRestoreUsesAPlainSnapshotAsItIs(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.Set("volumesnapshots/ns/mine", "{metadata: {uid: mine}, spec: {source: {persistentVolumeClaimName: data-db-0}}}")
		w.Set("volumesnapshotcontents/mine", `{metadata: {creationTimestamp: "1999-12-31T23:00:00Z"},
			spec: {driver: local.csi.hawser.io, source: {volumeHandle: "v1:local:%s"},
			volumeSnapshotRef: {namespace: ns, name: mine, uid: mine}}, status: {readyToUse: true, snapshotHandle: "s1:local:x"}}`,
			w.VolumeOf("data-db-0"))
		w.Snapshots["mine"] = "snapshot"
		w.expect(w.restore("data-db-0", func(r *Restore) { r.Apply = false }), "data-db-0@2h", "not taken with wal-db-0")
		w.Remove("statefulsets/ns/db") // or the cluster would object to a pod on an old volume and a new one
		w.Remove("pods/ns/db-0")
		w.expect(w.restore("data-db-0", func(r *Restore) { r.Keep = []string{"wal-db-0"} }))
		if w.DataOf("data-db-0") != "snapshot" || w.DataOf("wal-db-0") != "wal-db-0" || w.Snapshots["mine"] == "" {
			t.Errorf("the claims hold %q and %q", w.DataOf("data-db-0"), w.DataOf("wal-db-0"))
		}
	})
}

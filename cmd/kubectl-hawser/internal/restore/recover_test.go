package restore

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestRecoverKilledAtEveryCall(t *testing.T) {
	prepare := func(w *world) {
		w.backUpPods("2h", "db-0", "db-2")
		w.Lose("n0")
	}
	run := func(ctx context.Context, o Options) error { return Recover{Options: o, Node: "n0"}.Run(ctx) }
	killAtEveryCall(t, 3, prepare, run, func(w *world, aborted bool) {
		if w.expectPod("db-1", ""); !aborted {
			w.expectPod("db-0", "2h")
			w.expectPod("db-2", "2h")
		}
	})
}

func TestRecoverRefusesANodeThatIsAlive(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		refuses := func(reason, node string) {
			w.t.Helper()
			w.expectRefusal(reason, func() string { return w.recover(node) })
		}
		w.backUpPods("2h", "db-0")
		refuses("kubectl hawser drain n0", "n0")
		refuses("no local volume is on", "n00")
		w.Set("nodes/n0", "status: {conditions: [{type: Ready, status: 'False'}]}")
		refuses("its kubelet reports", "n0")
		w.Lose("n0")
		w.channel = []adminapi.Node{{Name: "n0"}}
		refuses("Hawser reaches it", "n0")
		w.expectRefusal("Hawser reaches it", func() string { return w.restore("sts/db") })
		w.channel[0].Problem, w.channel[0].Failed = "bad certificate", adminapi.Handshake
		refuses("Hawser reaches it", "n0")

		w.channel = nil // until the volumes are being filled
		w.Before = func(r fakeapi.Request) error {
			if r.Verb == "create" && r.Resource == "secrets" {
				w.channel = []adminapi.Node{{Name: "n0"}}
			}
			return nil
		}
		w.expect(w.recover("n0"), "Error:", "is alive")
		w.expect(w.recover("n0"), "Error:", "is alive")
		w.expectPod("db-0", "")
		w.Set("nodes/n0", "status: {conditions: [{type: Ready, status: 'True'}]}")
		w.expect(w.recover("n0", func(r *Recover) { r.Apply, r.Abort = false, true }), "given up")
		w.expectNoImports()

		w.Lose("n0")
		w.Remove("pods/hawser/controller")
		refuses("is not known until a controller", "n0")
	})
}

func TestRecoverGoesOnPastClaimsThatHaveNoBackup(t *testing.T) {
	inWorld(t, 3, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.backUp("1h", "data-db-2")
		old := w.VolumeOf("data-db-0")
		w.Remove("nodes/n0")
		parts := []string{"120m", "there is no backup of wal-db-2", "Error: these stay on n0", "force the pod db-0 off n0"}
		before := w.Version("")
		if w.expect(w.recover("n0", func(r *Recover) { r.Apply = false }), parts...); w.Version("") != before {
			t.Error("the plan changed the cluster")
		}
		w.expect(w.recover("n0"), parts...)
		if w.expectPod("db-0", "2h"); w.NodeOf("db-0") != "n1" || w.DataIn(old) != "data-db-0" {
			t.Errorf("db-0 is on %q, and its old volume holds %q", w.NodeOf("db-0"), w.DataIn(old))
		}
		w.expectRefusal("no such claim", func() string { return w.recover("n0", func(r *Recover) { r.Keep = []string{"ns/x"} }) })
		w.expect(w.recover("n0", func(r *Recover) { r.Empty = []string{"ns/wal-db-2"} }), "it will be empty")
		if w.DataOf("data-db-2") != "b1:nas:data-db-2@1h" || w.DataOf("wal-db-2") != "" || w.NodeOf("db-2") != "n1" {
			t.Errorf("db-2 has %q and %q", w.DataOf("data-db-2"), w.DataOf("wal-db-2"))
		}
		w.expect(w.recover("n0"), "Nothing is left to recover from n0")
	})
}

func TestRecoverKeepsTogetherTheClaimsOfAPodThatHasGone(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.backUp("1h", "wal-db-0")
		w.backups[2].Set = nil
		w.Set("nodes/n2", `{metadata: {labels: {local.csi.hawser.io/node: n2}}, status: {allocatable: {pods: 9},
			conditions: [{type: Ready, status: "True"}]}}`)
		w.Set("csistoragecapacities/hawser/n2",
			"{storageClassName: local, capacity: 10Gi, nodeTopology: {matchLabels: {local.csi.hawser.io/node: n2}}}")
		for _, key := range []string{"statefulsets/ns/db", "pods/ns/db-0", "nodes/n0"} {
			w.Remove(key)
		}
		w.expect(w.recover("n0"), "wal-db-0@2h")
		home := func(claim string) string {
			return kube.TopologyOf(fakeapi.Get[corev1.PersistentVolume](w.Server, "persistentvolumes/"+w.VolumeOf(claim)))
		}
		if home("data-db-0") != home("wal-db-0") {
			t.Errorf("the volumes are on %s and %s", home("data-db-0"), home("wal-db-0"))
		}
	})
}

func TestRestoreForcesAPodOffALostNode(t *testing.T) {
	inWorld(t, 2, func(w *world) {
		w.backUpPods("2h", "db-0", "db-1")
		w.Lose("n0")
		w.expect(w.restore("sts/db"), "force the pod db-0 off n0; evict the pod db-1")
		w.expectPod("db-0", "2h")
		w.expectPod("db-1", "2h")
	})
}

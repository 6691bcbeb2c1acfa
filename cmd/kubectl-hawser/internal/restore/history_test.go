package restore

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/move"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// date dates the volumes, which the fake provisioner does not, and lets some time pass.
func (w *world) date() {
	for _, pv := range fakeapi.List[corev1.PersistentVolume](w.Server, "persistentvolumes") {
		if pv.CreationTimestamp.IsZero() {
			w.Set("persistentvolumes/"+pv.Name, "metadata: {creationTimestamp: %q}", time.Now().Format(time.RFC3339))
		}
	}
	time.Sleep(10 * time.Minute)
}

func (w *world) move(edit func(*move.Command)) string {
	return w.run(func(ctx context.Context, o Options) error {
		c := move.Command{API: o.API, Namespace: "ns", Claims: []string{"data-db-0", "wal-db-0"}}
		c.Apply, c.Evict, c.Stdout, c.Stderr = true, true, o.Stdout, io.Discard
		edit(&c)
		return c.Run(ctx)
	})
}

func at(when string) func(*Restore) { return func(r *Restore) { r.At = when } }

// undoMistake restores the backups of 2h, and so gives up those of 1h.
func (w *world) undoMistake() {
	w.backUpPods("2h", "db-0")
	w.backUpPods("1h", "db-0")
	w.date()
	w.expect(w.restore("sts/db", at("100m")))
	w.date()
}

func TestARestoreIsNotUndoneByALaterRecovery(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.undoMistake()
		w.expect(w.restore("sts/db", at("1m"), func(r *Restore) { r.Apply = false }), "data-db-0@2h", "went back to older")
		w.Lose("n0")
		w.expect(w.recover("n0"), "went back to older data")
		w.expectPod("db-0", "2h")
		w.date()
		w.expect(w.restore("sts/db", at("50m"))) // when the claims still had those writes
		w.expectPod("db-0", "1h")
		w.date()
		w.expect(w.restore("sts/db"))
		w.expectPod("db-0", "1h")
	})
}

func TestRecoverTakesNoBackupOfTheEmptyClaimThatInheritReplaced(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.Set("namespaces/kube-system", "metadata: {uid: here}")
		w.backUpPods("2h", "db-0")
		w.backups[0].Volume, w.backups[1].Volume, w.backups[0].Cluster = "v1:local:lost-data", "v1:local:lost-wal", "far"
		w.backUpPods("1h", "db-0")
		w.date()
		w.expect(w.restore("sts/db", func(r *Restore) { r.Inherit = true }), "ANOTHER CLUSTER")
		w.date()
		w.Lose("n0")
		w.expectRefusal("--inherit", func() string { return w.recover("n0") })
	})
}

// killOnce kills a command at its first request for a draft.
func (w *world) killOnce(command func() string) {
	w.Before = func(r fakeapi.Request) error {
		if r.Verb == "create" && r.Resource == "persistentvolumeclaims" && !r.DryRun {
			return errors.New("killed")
		}
		return nil
	}
	w.expect(command(), "Error:", "killed")
	w.Before = nil
}

func TestRecoverDoesNotGoOnFromBackupsThatAReturnedNodeHasOutdated(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.Lose("n0")
		w.killOnce(func() string { return w.recover("n0") })
		w.backUpPods("1m", "db-0")
		w.expectRefusal("is newer than", func() string { return w.recover("n0") })
		w.expect(w.recover("n0", func(r *Recover) { r.Apply, r.Abort = false, true }))
		w.expect(w.recover("n0"))
		w.expectPod("db-0", "1m")
	})
}

func TestRestoreGoesOnOnlyWithWhatIsAskedFor(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.killOnce(func() string { return w.restore("sts/db") })
		w.expectRefusal("is being restored already", func() string {
			return w.restore("sts/db", func(r *Restore) { r.Keep = []string{"wal-db-0"} })
		})
		w.expectRefusal("from the namespace", func() string {
			return w.restore("data-db-0", func(r *Restore) { r.Namespace, r.ToNamespace = "shop", "ns" })
		})
	})
}

func TestRestoreInAnotherClass(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.Set("storageclasses/fast", "{provisioner: local.csi.hawser.io, volumeBindingMode: WaitForFirstConsumer}")
		w.Set("csistoragecapacities/hawser/fast",
			"{storageClassName: fast, capacity: 10Gi, nodeTopology: {matchLabels: {local.csi.hawser.io/node: n1}}}")
		w.expect(w.restore("sts/db", func(r *Restore) { r.Class = "fast" }))
		w.expectPod("db-0", "2h")
		pv := fakeapi.Get[corev1.PersistentVolume](w.Server, "persistentvolumes/"+w.VolumeOf("wal-db-0"))
		if w.expectNoImports(); pv.Spec.StorageClassName != "fast" || w.NodeOf("db-0") != "n1" {
			t.Errorf("the volume is in the class %s, and the pod on %s", pv.Spec.StorageClassName, w.NodeOf("db-0"))
		}
	})
}

func TestRecoverTellsOfADivergedStandby(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, 2*time.Hour)
		standbys.Copies[w.VolumeOf("wal-db-0")].Diverged = true
		w.expect(w.recoverWith(standbys), "data that later backups lack")
	})
}

func TestTimesAroundSummerTime(t *testing.T) {
	now := time.Date(2027, 1, 2, 0, 0, 0, 0, time.UTC)
	for text, want := range map[string]string{
		"2026-10-25 02:30 Europe/Berlin":    "came twice",
		"2026-11-01 01:30 America/New_York": "came twice",
		"2026-10-25 03:00 Europe/Berlin":    "2026-10-25T02:00:00Z",
		"2026-10-25T02:30:00+02:00":         "2026-10-25T00:30:00Z",
		"2026-03-29 02:30 Europe/Berlin":    "2026-03-29T01:00:00Z",
		"2026-03-08 02:30 America/New_York": "2026-03-08T07:00:00Z",
	} {
		parsed, err := parseTime(text, now)
		got := parsed.UTC().Format(time.RFC3339)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s gave %s, want %s", text, got, want)
		}
	}
}

func TestMoveAbortRemovesARestoresImports(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.backUpPods("2h", "db-0")
		w.killOnce(func() string { return w.restore("sts/db") })
		w.expect(w.move(func(c *move.Command) { c.Apply, c.Abort = false, true }), "given up")
		w.expectNoImports()
	})
}

func TestWhatWasUndoneOutlivesAMove(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.undoMistake()
		w.expect(w.move(func(c *move.Command) { c.Node, c.Image = "n1", "hawser" }))
		w.date()
		w.Lose("n1")
		w.expect(w.recover("n1"))
		w.expectPod("db-0", "2h")
	})
}

func TestGoingBackGivesUpTheBackupsOfTheRestoredVolumes(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		first := w.VolumeOf("data-db-0") + "," + w.VolumeOf("wal-db-0")
		w.undoMistake()
		w.backUpPods("1m", "db-0")
		w.expect(w.move(func(c *move.Command) { c.BackTo = first }))
		w.date()
		w.Lose("n0")
		w.expect(w.recover("n0"))
		w.expectPod("db-0", "1h")
	})
}

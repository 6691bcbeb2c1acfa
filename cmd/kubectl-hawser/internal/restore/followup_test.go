package restore

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestABackupFollowsARestoreThatUndoesTheNewestBackup(t *testing.T) {
	for name, test := range map[string]struct {
		at, snapshot, cluster string
		failure               error
		want                  []string
	}{
		"by hand":         {at: "100m", want: []string{"ns data-db-0 nas"}},
		"a failure":       {at: "100m", failure: errors.New("down"), want: []string{"ns data-db-0 nas"}},
		"the newest":      {},
		"scheduled":       {at: "100m", snapshot: "data-db-0-nightly-20000101-0300"},
		"another cluster": {at: "100m", cluster: "far"},
	} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 1)
			w.backUpPods("2h", "db-0")
			w.backUpPods("1h", "db-0")
			for i := range w.backups {
				w.backups[i].SnapshotName, w.backups[i].Cluster = test.snapshot, test.cluster
			}
			w.date()
			var made []string
			w.expect(w.restore("sts/db", at(test.at), func(r *Restore) {
				r.FollowUp = recovery.FollowUp{List: r.Backups, BackUp: func(_ context.Context, namespace, claim, target string) error {
					made = append(made, namespace+" "+claim+" "+target)
					return test.failure
				}}
			}))
			if !slices.Equal(made, test.want) || len(w.Keys("secrets")) > 0 {
				t.Errorf("%s: backed up %q, want %q; the journals %v are left", name, made, test.want, w.Keys("secrets"))
			}
			claim := fakeapi.Get[corev1.PersistentVolumeClaim](w.Server, "persistentvolumeclaims/ns/wal-db-0")
			if got := claim.Annotations[wellknown.RestoredAt]; got != recovery.Stamp(claim.CreationTimestamp.Time) {
				t.Errorf("%s: schedules are told that the claim was restored at %q", name, got)
			}
		})
	}
}

// A person who has restored the wrong instant must not have to wait for its upload.
func TestAnInterruptedBackupLeavesTheRestoreFinished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 1)
		w.backUpPods("2h", "db-0")
		w.backUpPods("1h", "db-0")
		w.date()
		said := w.run(func(ctx context.Context, o Options) error {
			ctx, interrupt := context.WithCancel(ctx)
			defer interrupt()
			r := Restore{Options: o, Request: Request{Namespace: "ns", What: "sts/db"}}
			at("100m")(&r)
			r.FollowUp = recovery.FollowUp{List: r.Backups, BackUp: func(context.Context, string, string, string) error {
				interrupt()
				return ctx.Err()
			}}
			return r.Run(ctx)
		})
		if left := w.Keys("secrets"); len(left) > 0 {
			t.Errorf("the journals %v are left", left)
		}
		w.expect(said, "--back-to")
	})
}

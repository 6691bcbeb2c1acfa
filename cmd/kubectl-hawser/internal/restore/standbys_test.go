package restore

import (
	"context"
	"errors"
	"io"
	"maps"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

// lostWithStandbys has lost n0, an hour after its pod's backups. The pod's standbys on n1 have this lag.
func lostWithStandbys(t *testing.T, lag time.Duration) (*world, *fakecluster.Standbys) {
	w := newWorld(t, 1)
	w.backUpPods("1h", "db-0")
	standbys := w.AddStandbys("n1", "data-db-0", "wal-db-0")
	for _, standby := range standbys.Copies {
		standby.Instant = time.Now().Add(-lag)
	}
	w.Lose("n0")
	return w, standbys
}

func (w *world) recoverWith(standbys *fakecluster.Standbys) string {
	return w.run(func(ctx context.Context, o Options) error {
		o.Ask, o.Stderr = standbys.Ask, o.Stdout
		return Recover{Options: o, Node: "n0"}.Run(ctx)
	})
}

func TestRecoverTakesTheNewerOfAStandbyAndABackup(t *testing.T) {
	t.Parallel()
	for lag, want := range map[time.Duration]string{time.Minute: "wal-db-0", 2 * time.Hour: "b1:nas:wal-db-0@1h"} {
		synctest.Test(t, func(t *testing.T) {
			w, standbys := lostWithStandbys(t, lag)
			out := w.recoverWith(standbys)
			if w.DataOf("wal-db-0") != want || w.NodeOf("db-0") != "n1" ||
				strings.Contains(out, "gives up the writes") != (lag < time.Hour) {
				t.Errorf("with a lag of %v, the claim holds %q:\n%s", lag, w.DataOf("wal-db-0"), out)
			}
		})
	}
}

func TestRecoverTakesNoBackupWhileTheStandbysAreUnknown(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, time.Minute)
		w.Set("storageclasses/local", "{parameters: {standbyEvery: 10s}}")
		standbys.Refuse[adminapi.ListStandbys] = errors.New("no")
		if out := w.recoverWith(standbys); !strings.Contains(out, "cannot be listed") || w.DataOf("wal-db-0") != "wal-db-0" {
			t.Errorf("the claim holds %q:\n%s", w.DataOf("wal-db-0"), out)
		}
	})
}

func TestARecoveryFromStandbysThatIsGivenUpUnsealsThem(t *testing.T) {
	t.Parallel()
	var standbys *fakecluster.Standbys
	var w *world
	fakecluster.KillAtEveryCall(t, fakecluster.Scenario{
		Setup: func(t *testing.T) *fakecluster.Cluster {
			w, standbys = lostWithStandbys(t, time.Minute)
			return w.Cluster
		},
		Run: func(ctx context.Context, _ *fakecluster.Cluster, abort bool, out io.Writer) error {
			o := w.options(abort, out)
			o.Ask = standbys.Ask
			return Recover{Options: o, Node: "n0"}.Run(ctx)
		},
		Check: func(t *testing.T, c *fakecluster.Cluster, aborted bool) {
			if c.DataOf("wal-db-0") != "wal-db-0" || aborted && standbys.Sealed() > 0 || len(c.Keys("volumesnapshots")) > 0 {
				t.Errorf("the claim holds %q, and %d standbys are sealed", c.DataOf("wal-db-0"), standbys.Sealed())
			}
		},
	})
}

func TestRecoverSaysHowToDoWithoutStandbysThatCannotBeSealed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, time.Minute)
		standbys.Refuse[adminapi.SealStandbys] = errors.New("the disk has failed")
		if out := w.recoverWith(standbys); !strings.Contains(out, "kubectl hawser restore -n ns data-db-0") {
			t.Fatalf("there is no way to the backups:\n%s", out)
		}
		out := w.run(func(ctx context.Context, o Options) error {
			o.Ask = standbys.Ask
			abort := o
			abort.Apply, abort.Abort = false, true
			return errors.Join(Recover{Options: abort, Node: "n0"}.Run(ctx),
				Restore{Options: o, Request: Request{Namespace: "ns", What: "data-db-0"}}.Run(ctx))
		})
		if w.DataOf("wal-db-0") != "b1:nas:wal-db-0@1h" || w.NodeOf("db-0") != "n1" {
			t.Errorf("the claim holds %q:\n%s", w.DataOf("wal-db-0"), out)
		}
	})
}

func TestRecoverImportsOnlyTheStandbysOfItsPlan(t *testing.T) {
	t.Parallel()
	for _, keeper := range []string{"n1", "unfit"} { // the pod cannot run on the second, whose standbys are copied
		synctest.Test(t, func(t *testing.T) {
			w, standbys := lostWithStandbys(t, time.Minute)
			for volume, standby := range standbys.Copies {
				standby.Node, standby.Volume = keeper, "v1:local:vol-"+strings.Repeat("a", 24)+csiid.NodeSuffix(volume)
				w.Set("persistentvolumes/"+volume, "{spec: {csi: {volumeHandle: %q}}}", standby.Volume)
			}
			standbys.Refuse[adminapi.SealStandbys] = errors.New("no") // which leaves the imports
			out := w.recoverWith(standbys)
			contents, err := snapshots.ListContents(t.Context(), w.Client())
			if len(contents) != len(standbys.Copies) {
				t.Fatalf("there are %d imports: %v\n%s", len(contents), err, out)
			}
			for _, content := range contents {
				if id := content.ID(); id == csiid.AnyKeeper(id) || id != csiid.OnKeeper(id, keeper) {
					t.Errorf("%s does not name %s", id, keeper)
				}
			}
		})
	}
}

func TestStandbysOfDifferentInstantsAreTakenOnlyIfAsked(t *testing.T) {
	t.Parallel()
	for _, mixed := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 1)
			standbys := w.AddStandbys("n1", "data-db-0", "wal-db-0")
			standbys.Copies[w.VolumeOf("wal-db-0")].InstantID = "another"
			w.Lose("n0")
			out := w.run(func(ctx context.Context, o Options) error {
				o.Ask, o.Mixed = standbys.Ask, mixed
				return Recover{Options: o, Node: "n0"}.Run(ctx)
			})
			if moved := w.NodeOf("db-0") == "n1"; moved != mixed || !mixed && !strings.Contains(out, "--mixed") {
				t.Errorf("with mixed %t, the pod is on %s:\n%s", mixed, w.NodeOf("db-0"), out)
			}
		})
	}
}

func TestRecoverYieldsToAPromotionThatBeginsAtTheSameTime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, time.Minute)
		standbys.Refuse[adminapi.SealStandbys] = errors.New("no") // which leaves a journal to pass off as the operator's
		w.recoverWith(standbys)
		clear(standbys.Refuse)
		key := w.Keys("secrets")[0]
		journal := fakeapi.Get[corev1.Secret](w.Server, key)
		w.Remove(key)
		journal.ObjectMeta = metav1.ObjectMeta{Namespace: wellknown.PromotionsNamespace, Name: "promotion"}
		w.Before = func(r fakeapi.Request) error {
			if r.Verb == "create" && r.Resource == "secrets" {
				w.Put(journal)
			}
			return nil
		}
		out := w.recoverWith(standbys)
		if !strings.Contains(out, "operator is promoting") || standbys.Sealed() > 0 || len(w.Keys("secrets")) != 1 {
			t.Errorf("the journals are %v:\n%s", w.Keys("secrets"), out)
		}
	})
}

// The operator sees the imports, and cannot read the journal.
func TestRecoverImportsStandbysBeforeItSavesItsJournal(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, time.Minute)
		w.Before = func(r fakeapi.Request) error {
			if r.Verb == "create" && r.Resource == "secrets" && len(w.Keys("volumesnapshotcontents")) == 0 {
				t.Error("the journal comes first")
			}
			return nil
		}
		if out := w.recoverWith(standbys); w.NodeOf("db-0") != "n1" {
			t.Error(out)
		}
	})
}

// interruptRecovery leaves a recovery whose standbys are sealed, and whose pod has not been deleted.
func (w *world) interruptRecovery(standbys *fakecluster.Standbys) {
	w.Before = func(r fakeapi.Request) error {
		if r.Verb == "delete" && r.Resource == "pods" && !r.DryRun {
			return errors.New("killed")
		}
		return nil
	}
	w.recoverWith(standbys)
	w.Before = nil
}

func TestARecoveryThatGoesOnTakesWhatItsStandbysGotMeanwhile(t *testing.T) {
	t.Parallel()
	for _, copied := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			w, standbys := lostWithStandbys(t, time.Minute)
			if copied {
				w.AddNode("n2")
				w.Set("nodes/n1", "{spec: {unschedulable: true}}")
			}
			w.interruptRecovery(standbys)
			standbys.Follow("later")
			out := w.recoverWith(standbys)
			if w.DataOf("wal-db-0") != "later" || (w.NodeOf("db-0") != "n1") != copied || standbys.Sealed() != 2 {
				t.Errorf("the claim holds %q, and %d standbys are sealed:\n%s", w.DataOf("wal-db-0"), standbys.Sealed(), out)
			}
		})
	}
}

func TestARecoveryDoesNotGoOnIfAnotherNodeHasNewerStandbys(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, time.Minute)
		w.interruptRecovery(standbys)
		for volume, older := range maps.Clone(standbys.Copies) {
			newer := *older
			newer.Node, newer.Sealed, newer.Instant = "n2", false, time.Now()
			standbys.Copies["newer "+volume] = &newer
		}
		if out := w.recoverWith(standbys); !strings.Contains(out, "newer than what its unfinished recovery began with") {
			t.Error(out)
		}
	})
}

func TestTheWayToGoOnWithAMixedRecoveryIsMixedToo(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, time.Minute)
		standbys.Refuse[adminapi.SealStandbys] = errors.New("no")
		out := w.run(func(ctx context.Context, o Options) error {
			o.Ask, o.Mixed = standbys.Ask, true
			return Recover{Options: o, Node: "n0"}.Run(ctx)
		})
		if !strings.Contains(out, "Go on with: kubectl hawser recover n0 --mixed --apply") {
			t.Error(out)
		}
	})
}

func TestRecoverWarnsOnlyOfOtherNodesThatDoNotAnswer(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w, standbys := lostWithStandbys(t, time.Minute)
		w.Set("nodes/n0", `{status: {addresses: [{address: 10.0.0.1}, {address: "fd00::1"}]}}`)
		for _, node := range []string{"n0", "at 10.0.0.1:9826", "at [fd00::1]:9826", "n01", "at 10.0.0.11:9826"} {
			standbys.Unasked = append(standbys.Unasked, "the node "+node+" does not answer the controller")
		}
		out := w.recoverWith(standbys)
		for i, why := range standbys.Unasked {
			if strings.Contains(out, why) != (i > 2) {
				t.Errorf("the warning that %s is wrong, or missing:\n%s", why, out)
			}
		}
	})
}

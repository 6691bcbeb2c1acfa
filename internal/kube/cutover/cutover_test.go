package cutover_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

var both = []string{"data-db-0", "wal-db-0"}

func database(t *testing.T, replicas int) *fakecluster.Cluster {
	c := fakecluster.New(t, "n1", "n2")
	c.StatefulSet("db", replicas, "data", "wal")
	return c
}

func engine(c *fakecluster.Cluster, out io.Writer) *cutover.Engine {
	return &cutover.Engine{API: c.Client(), Stdout: out, Stderr: out, Command: "again", Evict: true}
}

// run gives each claim the snapshot of its own name, as a command would.
func run(ctx context.Context, e *cutover.Engine, like cutover.Target, abort bool, claims ...string) error {
	u, err := e.Find(ctx, "ns", claims...)
	if err == nil && u == nil && abort {
		bound, err := e.Bound(ctx, "ns", claims...)
		fmt.Fprintln(e.Stdout, bound)
		return err
	} else if err == nil && u == nil {
		r := cutover.Request{Kind: cutover.Restore, Namespace: "ns"}
		for _, claim := range claims {
			like.Claim, like.Source = claim, &corev1.TypedLocalObjectReference{Kind: "VolumeSnapshot", Name: claim}
			r.Targets = append(r.Targets, like)
		}
		u, err = e.Plan(ctx, r)
	}
	if err != nil {
		return err
	} else if abort {
		return u.Abort(ctx)
	}
	return u.Run(ctx)
}

// standbys is a LastPass, after which each claim's snapshot has what the claim has.
func standbys(c *fakecluster.Cluster) cutover.Hook {
	return func(_ context.Context, u *cutover.Unit) error {
		for _, m := range u.Members {
			c.Snapshots[m.Name()] = c.DataIn(m.From.Volume)
		}
		return nil
	}
}

// A pod may run between the kill, the abort that is killed too, and the run that finishes.
func TestLateDraftsHaveEveryWriteThoughAnAbortIsKilledToo(t *testing.T) {
	t.Parallel()
	late := cutover.Target{Late: true, Node: "n2"}
	fakecluster.KillAtEveryCall(t, fakecluster.Scenario{
		Claims: both,
		Setup: func(t *testing.T) *fakecluster.Cluster {
			c := database(t, 1)
			c.Writes = true
			ctx, kill := context.WithCancel(t.Context())
			defer kill()
			e := engine(c, io.Discard)
			e.LastPass = standbys(c)
			c.Before = func(r fakeapi.Request) error { // when the copy is whole, and about to be swapped in
				if r.Verb == "delete" && strings.Contains(r.Name, "-move-") {
					kill()
				}
				return ctx.Err()
			}
			if run(ctx, e, late, false, both...) == nil {
				t.Fatal("it was not killed")
			}
			c.Before = nil
			return c
		},
		Run: func(ctx context.Context, c *fakecluster.Cluster, abort bool, out io.Writer) error {
			e := engine(c, out)
			e.LastPass = standbys(c)
			if c.Before != nil { // the run that is to be killed
				if err := run(ctx, e, late, true, both...); err != nil {
					return err
				}
			}
			return run(ctx, e, late, abort, both...)
		},
	})
}

func TestReplicasStopTogetherOrNotAtAll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, all := database(t, 2), append([]string{"data-db-1", "wal-db-1"}, both...)
		for _, claim := range all {
			c.Snapshots[claim] = "then"
		}
		c.Budget("db", 1)
		e := engine(c, io.Discard)
		if err := run(t.Context(), e, cutover.Target{}, false, all...); !errors.Is(err, cutover.ErrBudget) {
			t.Fatal(err)
		}
		old := c.VolumeOf("wal-db-1")
		e.OverrideBudget = true
		err := run(t.Context(), e, cutover.Target{}, false, all...)
		c.Settle()
		if err != nil || c.SideBySide || c.DataOf("wal-db-1") != "then" || c.NodeOf("db-0")+c.NodeOf("db-1") != "n1n2" {
			t.Fatal(err, c.SideBySide, c.DataOf("wal-db-1"), c.NodeOf("db-0"), c.NodeOf("db-1"))
		}
		left, ok := cutover.LeftOf(fakeapi.Get[corev1.PersistentVolume](c.Server, "persistentvolumes/"+old))
		if !ok || left.By != cutover.Restore || time.Since(left.At) > time.Minute ||
			!strings.Contains(left.WayBack, strings.Join(all, " ")) || left.Copied {
			t.Errorf("%+v", left)
		}
	})
}

func TestALostNodesPodAndBackupAreNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t, 1)
		c.Budget("db", 0)
		c.Lose("n1")
		c.Set("persistentvolumeclaims/ns/wal-db-0", `{metadata: {finalizers:
			[kubernetes.io/pvc-protection, snapshot.storage.kubernetes.io/pvc-as-source-protection]}}`)
		c.Before = func(r fakeapi.Request) error {
			if r.Resource == "secrets" && r.Namespace != "home" {
				t.Error("it asked for", r.Key())
			}
			return nil
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		e := engine(c, io.Discard)
		e.Lost, e.Home, e.LastPass = "n1", "home", standbys(c)
		err := run(ctx, e, cutover.Target{Late: true}, false, both...)
		if c.Settle(); err != nil || c.NodeOf("db-0") != "n2" || c.DataOf("wal-db-0") != "wal-db-0" {
			t.Fatal(err, c.NodeOf("db-0"))
		}
	})
}

func TestAClaimThatIsTakenKeepsThePodOffTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t, 1)
		c.Snapshots = map[string]string{"data-db-0": "then", "wal-db-0": "then"}
		c.Before = func(r fakeapi.Request) error {
			if claim := fakeapi.Get[corev1.PersistentVolumeClaim](c.Server, "persistentvolumeclaims/ns/data-db-0"); r.Name ==
				"data-db-0" && claim != nil && claim.DeletionTimestamp == nil && c.DataOf(claim.Name) == "then" {
				c.Set(r.Key(), "{spec: {volumeName: other}}")
			}
			return nil
		}
		err := run(t.Context(), engine(c, io.Discard), cutover.Target{}, false, both...)
		wal := fakeapi.Get[corev1.PersistentVolumeClaim](c.Server, "persistentvolumeclaims/ns/wal-db-0")
		if c.Settle(); !strings.Contains(fmt.Sprint(err), "data-db-0 --back-to") || wal.DeletionTimestamp == nil {
			t.Fatal(err, wal)
		}
	})
}

func TestAForgedJournalIsNotFollowed(t *testing.T) {
	const member = `{"claim": {"metadata": {"name": "data"}, "spec": {"volumeName": "gone"}}, "from": {"volume": "gone"},
		"to": {"volume": %q}}`
	sound := fmt.Sprintf(member, "")
	for name, j := range map[string]struct{ namespace, kind, members string }{
		"another tenant's volume": {members: fmt.Sprintf(member, "theirs")},
		"another namespace":       {namespace: "other", members: fmt.Sprintf(member, "theirs")},
		"a command as its kind":   {kind: "; reboot", members: sound},
		"a claim twice":           {members: sound + "," + sound},
		"a member that is null":   {members: sound + ", null"},
		"no members":              {},
		"":                        {members: sound},
	} {
		s := fakeapi.New(t)
		s.Set("persistentvolumes/theirs", "{spec: {claimRef: {namespace: other, name: data}}}")
		secret := &corev1.Secret{Type: "csi.hawser.io/move", Data: map[string][]byte{"journal.json": fmt.Appendf(nil,
			`{"version": 3, "id": "forged", "kind": %q, "namespace": %q, "copied": true, "members": [%s]}`,
			cmp.Or(j.kind, "drain"), cmp.Or(j.namespace, "ns"), j.members)}}
		secret.Namespace, secret.Name = "ns", "data-move"
		s.Put(secret)
		e := &cutover.Engine{API: s.Client()}
		found, _ := e.Find(t.Context(), "ns", "data")
		all, err := e.Underway(t.Context(), "")
		if valid := name == ""; (found != nil) != valid || (len(all) > 0) != valid || err != nil {
			t.Errorf("with %q it found %v and %v, and %v", name, found, all, err)
		}
	}
}

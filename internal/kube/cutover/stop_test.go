package cutover_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

func TestNoEvictionErasesAClaimThatWasDeletedUnderThePod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t, 1)
		c.Snapshots["data-db-0"] = "then"
		if err := c.Client().Claims("ns").Delete(t.Context(), "wal-db-0", metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		err := run(t.Context(), engine(c, io.Discard), cutover.Target{}, false, "data-db-0")
		if !strings.Contains(fmt.Sprint(err), "wal-db-0, which is deleted") {
			t.Error("the restore gave", err)
		}
	})
}

// A policy tool may put a volume's reclaim policy back while the new volume is being filled.
func TestAnOldVolumeIsRetainedThoughItsPolicyWasPutBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := fakecluster.New(t, "n1")
		c.StatefulSet("db", 1, "data")
		c.Snapshots["data-db-0"] = "then"
		e, old := engine(c, io.Discard), c.VolumeOf("data-db-0")
		e.LastPass = func(context.Context, *cutover.Unit) error {
			c.Set("persistentvolumes/"+old, "{spec: {persistentVolumeReclaimPolicy: Delete}}")
			return nil
		}
		if err := run(t.Context(), e, cutover.Target{}, false, "data-db-0"); err != nil || c.DataIn(old) == "" {
			t.Error("the old volume has gone, or:", err)
		}
	})
}

// interrupted returns a cluster in which a restore of both claims was killed at the first request that matches.
func interrupted(t *testing.T, at func(*fakecluster.Cluster, fakeapi.Request) bool) *fakecluster.Cluster {
	c := database(t, 1)
	c.Snapshots = map[string]string{"data-db-0": "then", "wal-db-0": "then"}
	ctx, kill := context.WithCancel(t.Context())
	defer kill()
	c.Before = func(r fakeapi.Request) error {
		if at(c, r) {
			kill()
		}
		return ctx.Err()
	}
	if run(ctx, engine(c, io.Discard), cutover.Target{}, false, both...) == nil {
		t.Fatal("it was not killed")
	}
	c.Before = nil
	return c
}

type noPods struct{ cutover.Copier }

func (noPods) Remove(context.Context, *cutover.Unit) error { return nil }

// reserved counts the volumes that the next claim of some name would get.
func reserved(c *fakecluster.Cluster) (count int) {
	for _, pv := range fakeapi.List[corev1.PersistentVolume](c.Server, "persistentvolumes") {
		if pv.Spec.ClaimRef.UID == "" {
			count++
		}
	}
	return count
}

func TestClaimsWhoseJournalIsDeletedEndOnTheSameSide(t *testing.T) {
	for want, at := range map[string]func(*fakecluster.Cluster, fakeapi.Request) bool{
		"then then":          func(c *fakecluster.Cluster, _ fakeapi.Request) bool { return c.DataOf(both[0]) == "then" },
		"data-db-0 wal-db-0": func(c *fakecluster.Cluster, _ fakeapi.Request) bool { return reserved(c) == 2 },
	} {
		synctest.Test(t, func(t *testing.T) {
			c := interrupted(t, at)
			c.Remove(c.Keys("secrets")[0])
			var out strings.Builder
			for _, claim := range both { // one that is not held any more gives an error
				e := engine(c, &out)
				e.Copier = noPods{}
				fmt.Fprintln(&out, e.AbortUnrecorded(t.Context(), "ns", claim))
			}
			c.Settle()
			if got := c.DataOf(both[0]) + " " + c.DataOf(both[1]); got != want || c.NodeOf("db-0") == "" || reserved(c) > 0 {
				t.Errorf("the claims hold %q, want %q; %d volumes are reserved\n%s", got, want, reserved(c), &out)
			}
		})
	}
}

// The run that was interrupted here might be going on elsewhere, and would let the claims go without a further look.
func TestAnAbortDoesNotRaceWithTheSwap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := interrupted(t, func(c *fakecluster.Cluster, _ fakeapi.Request) bool { return reserved(c) > 0 })
		err := run(t.Context(), engine(c, io.Discard), cutover.Target{}, true, both...)
		if !errors.Is(err, cutover.ErrTooLate) {
			t.Error("the abort gave", err)
		}
	})
}

package cutover_test

import (
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

func TestOnlyAVolumeWithAClaimsDataNamesThatClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const name = "data-db-0"
		c := fakecluster.New(t, "n1", "n2")
		c.StatefulSet("db", 1, "data")
		c.Snapshots[name] = name
		var uids, volumes []string
		// swap wants the new volume to name the claims that these earlier swaps replaced.
		swap := func(target cutover.Target, replaced ...int) {
			t.Helper()
			c.Settle()
			claim := fakeapi.Get[corev1.PersistentVolumeClaim](c.Server, "persistentvolumeclaims/ns/"+name)
			uids, volumes, target.Claim = append(uids, string(claim.UID)), append(volumes, claim.Spec.VolumeName), name
			u, err := engine(c, io.Discard).Plan(t.Context(),
				cutover.Request{Kind: cutover.Restore, Namespace: "ns", Targets: []cutover.Target{target}})
			if err == nil {
				err = u.Run(t.Context())
			}
			if err != nil {
				t.Fatal(err)
			}
			var want []string
			for _, i := range replaced {
				want = append(want, uids[i])
			}
			slices.Sort(want)
			pv := fakeapi.Get[corev1.PersistentVolume](c.Server, "persistentvolumes/"+c.VolumeOf(name))
			if got := pv.Annotations[mover.FormerUIDs]; got != strings.Join(want, ",") {
				t.Fatalf("the volume names %q, want %v", got, want)
			}
		}
		restored := cutover.Target{Source: &corev1.TypedLocalObjectReference{Kind: "VolumeSnapshot", Name: name}}
		swap(restored, 0)
		swap(restored, 0, 1)
		swap(cutover.Target{BackTo: volumes[0]}, 0, 1, 2)
		swap(cutover.Target{Empty: true})
		swap(cutover.Target{BackTo: volumes[0]}, 0, 1, 2)
		swap(cutover.Target{BackTo: volumes[4]})
	})
}

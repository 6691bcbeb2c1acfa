package conformance

import (
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness"
)

// outlivesItsNode takes a volume through growth, the loss of its node, a promotion, and that node's return.
func outlivesItsNode(t *testing.T, r rig) {
	r.setup.Parameters = with(r.setup.Parameters, "standbyEvery", "1s")
	d, first, second := r.startTwoNodes(t)
	old := d.Volume(t, r.claim)
	pod := old.MountIn(t, harness.PodWithUID("old"))
	pod.Write(t, "first")
	if on := d.AwaitSet(t, old); on != second {
		t.Fatalf("the standby is on %s", on.Name)
	}
	_, err := old.Expand(t.Context(), old.Capacity+16*harness.MiB)
	harness.Must(t, err)
	pod.Write(t, "grown")
	d.AwaitSet(t, old)

	first.Kill(t)
	sealed, err := d.AskStandbys(t.Context(), adminapi.SealStandbys, harness.StandbyRequest(old))
	if harness.Must(t, err); len(sealed.Copies) != 1 || !sealed.Copies[0].Sealed || sealed.Copies[0].Size < old.Capacity {
		t.Fatalf("sealed %+v, of a volume of %d bytes", sealed, old.Capacity)
	}
	// The standby outlasts a promotion that is undone.
	harness.Must(t, d.Volume(t, old.FromStandby(second)).Delete(t.Context()))
	promoted := d.Volume(t, old.FromStandby(second))
	heir := promoted.MountIn(t, harness.PodWithUID("new"))
	heir.Want(t, "grown")
	heir.Write(t, "promoted")

	first.Start(t)
	pod.Write(t, "written by a node that was given up")
	if on := d.AwaitSet(t, promoted); on != first {
		t.Fatalf("the promoted volume's standby is on %s", on.Name)
	}
	heir.Want(t, "promoted")
	// This restore is a copy to another node than the standby's.
	copied := promoted.FromStandby(second)
	copied.Parameters = with(copied.Parameters, "standbyEvery", "0")
	d.Volume(t, copied).Mount(t, second).Want(t, "promoted")
	pod.Want(t, "written by a node that was given up")
}

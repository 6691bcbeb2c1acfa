package conformance

import (
	"context"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

// wholeLife takes a volume from creation to deletion. It makes each call through do, and names the server that answers it.
func (r rig) wholeLife(t *testing.T, d *harness.Driver, do func(*harness.Server, func(context.Context) error)) {
	t.Helper()
	r.claim.Name = harness.NewName("pvc")
	var v *harness.Volume
	do(d.Controller, func(ctx context.Context) error {
		made, err := d.Create(ctx, r.claim)
		if err == nil && v != nil && (made.ID != v.ID || made.Capacity != v.Capacity) {
			t.Fatalf("the same request made %s of %d bytes, and then %s of %d", v.ID, v.Capacity, made.ID, made.Capacity)
		}
		v = made
		return err
	})
	target := v.Target(d.Node, harness.Pod{})
	reader := v.Target(d.Node, harness.Pod{Name: "reader", ReadOnly: true})
	onNode := func(call func(context.Context, *harness.Server) error) func(context.Context) error {
		return func(ctx context.Context) error { return call(ctx, d.Node) }
	}

	do(d.Controller, onNode(v.Attach))
	do(d.Node, onNode(v.Stage))
	do(d.Node, target.Publish)
	target.Write(t, "first")
	do(d.Node, reader.Publish)
	// Kubernetes starts again from the top when kubelet restarts.
	for _, call := range []func(context.Context) error{onNode(v.Attach), onNode(v.Stage), target.Publish} {
		harness.Must(t, call(t.Context()))
	}
	wantMounts(t, d.Node, target.Path, 1)
	wantMounts(t, d.Node, reader.Path, 1)
	reader.Want(t, "first")
	target.Write(t, "second")

	do(d.Node, reader.Unpublish)
	do(d.Node, target.Unpublish)
	wantGone(t, d.Node.Machine, target.Path)
	do(d.Node, onNode(v.Unstage))
	wantMounts(t, d.Node, v.StagingPath(d.Node), 0)
	do(d.Controller, onNode(v.Detach))
	if r.has(Snapshots) {
		r.snapshotLife(t, d, v, do)
	}
	do(d.Controller, v.Delete)
}

func (r rig) snapshotLife(t *testing.T, d *harness.Driver, v *harness.Volume, do func(*harness.Server, func(context.Context) error)) {
	t.Helper()
	var id string
	do(d.Controller, func(ctx context.Context) error {
		snapshot, err := v.Snapshot(ctx, v.Name)
		if err == nil && id != "" && snapshot.GetSnapshotId() != id {
			t.Fatalf("the same request made %s, and then %s", id, snapshot.GetSnapshotId())
		}
		id = snapshot.GetSnapshotId()
		return err
	})
	do(d.Controller, func(ctx context.Context) error { return d.DeleteSnapshot(ctx, id) })
}

func everyCallRepeats(t *testing.T, r rig) {
	r.wholeLife(t, r.start(t), func(_ *harness.Server, call func(context.Context) error) {
		t.Helper()
		harness.Must(t, call(t.Context()))
		harness.Must(t, call(t.Context()))
	})
}

// survivesKills gives each call to a server that has only its records and the kernel to go by.
func survivesKills(t *testing.T, r rig) {
	r.wholeLife(t, r.start(t), func(server *harness.Server, call func(context.Context) error) {
		t.Helper()
		harness.Must(t, call(t.Context()))
		server.Restart(t)
	})
}

func survivesReboot(t *testing.T, r rig) {
	d := r.start(t)
	moved := r.mount(t, d, "moved")
	staying := []*harness.Target{r.mount(t, d, "staying")}
	if r.has(RawBlock) {
		r.claim.Block = true
		staying = append(staying, r.mount(t, d, "staying"))
	}
	d.Node.Reboot(t)
	wantMounts(t, d.Node, d.Node.Dir+"/volumes", 0)

	// In another order than before, so that device names do not come back the same.
	for _, target := range slices.Backward(staying) {
		// An OK now would give the pod the node's own disk, or another volume's device.
		harness.WantCode(t, target.Publish(t.Context()), codes.FailedPrecondition)
		harness.Must(t, target.Volume.Stage(t.Context(), d.Node))
		harness.Must(t, target.Publish(t.Context()))
		target.Want(t, "staying")
	}
	// Its record may name a device that is now another volume's.
	moved.Unmount(t)
	for _, target := range staying {
		target.Write(t, "undisturbed")
		target.Want(t, "undisturbed")
	}
	moved.Volume.Mount(t, d.Node).Want(t, "moved")
}

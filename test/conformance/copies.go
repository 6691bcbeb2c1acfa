package conformance

import (
	"context"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

func snapshot(t *testing.T, v *harness.Volume) string {
	t.Helper()
	taken, err := v.Snapshot(t.Context(), "")
	harness.Must(t, err)
	return taken.GetSnapshotId()
}

func (r rig) restore(t *testing.T, d *harness.Driver, snapshotID string) *harness.Volume {
	t.Helper()
	r.claim.FromSnapshot = snapshotID
	return d.Volume(t, r.claim)
}

func (r rig) clone(t *testing.T, d *harness.Driver, source *harness.Volume) *harness.Volume {
	t.Helper()
	r.claim.FromVolume = source.ID
	return d.Volume(t, r.claim)
}

// copiesHoldTheirInstant copies a mounted volume, and mounts the copies beside it.
func copiesHoldTheirInstant(t *testing.T, r rig) {
	d := r.start(t)
	source := r.mount(t, d, "at the snapshot")
	id := snapshot(t, source.Volume)
	source.Write(t, "at the clone")
	cloned := r.clone(t, d, source.Volume)
	source.Write(t, "latest")

	r.claim.Size = 2 * d.Setup.Size
	restored := r.restore(t, d, id).Mount(t, d.Node)
	restored.Want(t, "at the snapshot")
	if restored.Volume.Capacity < r.claim.Size {
		t.Errorf("restored with %d bytes, want %d", restored.Volume.Capacity, r.claim.Size)
	}
	r.wantSize(t, restored, restored.Volume.Capacity)
	restored.Write(t, "restored and changed")

	clone := cloned.Mount(t, d.Node)
	clone.Want(t, "at the clone")
	clone.Write(t, "cloned and changed")
	source.Want(t, "latest")
	restored.Want(t, "restored and changed")
}

func copiesOutliveSources(t *testing.T, r rig) {
	d := r.start(t)
	source := r.mount(t, d, "first")
	source.Unmount(t)
	id := snapshot(t, source.Volume)
	harness.Must(t, source.Volume.Delete(t.Context()))
	restored := r.restore(t, d, id)
	harness.Must(t, d.DeleteSnapshot(t.Context(), id))
	clone := r.clone(t, d, restored)
	harness.Must(t, restored.Delete(t.Context()))
	clone.Mount(t, d.Node).Want(t, "first")
}

// deletesInAnyOrder has the orders that copiesOutliveSources and every test's clearing up do not.
func deletesInAnyOrder(t *testing.T, r rig) {
	d := r.start(t)
	const source, snap, restored = 0, 1, 2
	for _, order := range [][3]int{{source, restored, snap}, {snap, source, restored}, {snap, restored, source}, {restored, source, snap}} {
		v := d.Volume(t, r.claim)
		id := snapshot(t, v)
		deletes := [3]func(context.Context) error{
			source:   v.Delete,
			snap:     func(ctx context.Context) error { return d.DeleteSnapshot(ctx, id) },
			restored: r.restore(t, d, id).Delete,
		}
		for _, next := range order {
			harness.Must(t, deletes[next](t.Context()))
		}
	}
}

func groupCallsRepeat(t *testing.T, r rig) {
	d := r.start(t)
	first, second := d.Volume(t, r.claim), d.Volume(t, r.claim)
	group, err := d.SnapshotGroup(t.Context(), "group", first.ID, second.ID)
	harness.Must(t, err)
	again, err := d.SnapshotGroup(t.Context(), "group", second.ID, first.ID)
	harness.Must(t, err)
	if again.GetGroupSnapshotId() != group.GetGroupSnapshotId() || len(again.GetSnapshots()) != 2 {
		t.Fatalf("the same request made %v, and then %v", group, again)
	}
	_, err = d.SnapshotGroup(t.Context(), "group", first.ID)
	harness.WantCode(t, err, codes.AlreadyExists)

	harness.Must(t, second.Delete(t.Context()))
	_, err = d.SnapshotGroup(t.Context(), "partial", first.ID, second.ID)
	harness.WantCode(t, err, codes.NotFound)

	get := &csi.GetVolumeGroupSnapshotRequest{GroupSnapshotId: group.GetGroupSnapshotId(), Secrets: d.Setup.Secrets}
	reply, err := harness.Retry(t.Context(), d.Controller.GetVolumeGroupSnapshot, get)
	if members := reply.GetGroupSnapshot().GetSnapshots(); len(members) != 2 {
		t.Fatalf("after the deletion of a source, the group has %v; error %v", members, err)
	}
	harness.Must(t, d.DeleteGroup(t.Context(), group))
	harness.Must(t, d.DeleteGroup(t.Context(), group))
	_, err = harness.Retry(t.Context(), d.Controller.GetVolumeGroupSnapshot, get)
	harness.WantCode(t, err, codes.NotFound)
}

// groupsAreOneInstant takes group snapshots while a writer puts each number on one volume and then on the other.
func groupsAreOneInstant(t *testing.T, r rig) {
	d := r.start(t)
	r.wantGroupsOfOneInstant(t, d, "", 3, r.mount(t, d, ""), r.mount(t, d, ""))
}

// groupBackupsAreOneInstant has a third volume in another store, if one server makes the volumes of both.
func groupBackupsAreOneInstant(t *testing.T, r rig) {
	d := r.start(t)
	r.addPlaces(t, d)
	targets := []*harness.Target{r.mount(t, d, ""), r.mount(t, d, "")}
	if d.Controller != d.Node && d.Setup.Channel == 0 {
		_, err := d.BackUpGroup(t.Context(), "", backupTarget, targets[0].Volume.ID, targets[1].Volume.ID)
		harness.WantCode(t, err, codes.FailedPrecondition, "one instant", "set peers")
		return
	}
	if keeper(d) == d.Node {
		targets = append(targets, d.Volume(t, r.inSpare(d, r.claim)).Mount(t, d.Node))
	}
	r.wantGroupsOfOneInstant(t, d, backupTarget, 1, targets...)
}

func (r rig) wantGroupsOfOneInstant(t *testing.T, d *harness.Driver, target string, rounds int, pods ...*harness.Target) {
	t.Helper()
	var ids []string
	for _, pod := range pods {
		ids = append(ids, pod.Volume.ID)
	}
	writer := harness.Alternate(t, pods...)
	groups := map[uint64]*csi.VolumeGroupSnapshot{}
	for range rounds {
		least := writer.Advance(t)
		group, err := d.BackUpGroup(t.Context(), "", target, ids...)
		harness.Must(t, err)
		groups[least] = group
	}
	writer.Stop()
	for least, group := range groups {
		copies := make([]*harness.Target, len(ids))
		for _, member := range group.GetSnapshots() {
			copies[slices.Index(ids, member.GetSourceVolumeId())] = r.restore(t, d, member.GetSnapshotId()).Mount(t, d.Node)
		}
		harness.WantOneInstant(t, least, copies...)
	}
}

//go:build long

package vendors

import (
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/test/harness"
)

// The array takes the snapshot only after the node has thawed, and the next controller finds that snapshot.
func TestASetIsMixedIfAControllerIsKilledDuringItsCut(t *testing.T) {
	d := startTwoDrivers(t)
	release, finish := d.atTheCut()
	d.network.Controller.Kill(t)
	d.writer.Advance(t)
	release()
	d.network.Controller.Start(t)
	taken, whyMixed := finish()
	wantMixed(t, whyMixed, "lost touch")
	d.wantEachWhole(taken)
}

func TestASetIsMixedIfAMemberIsThawedDuringItsCut(t *testing.T) {
	d := startTwoDrivers(t)
	release, finish := d.atTheCut()
	if thawed, err := fsfreeze.Thaw(d.pods[1].Path); !thawed {
		t.Errorf("the volume was not frozen: %v", err)
	}
	d.writer.Advance(t)
	release()
	taken, whyMixed := finish()
	wantMixed(t, whyMixed, "another process ended the pause")
	d.wantEachWhole(taken)
}

func TestASetIsMixedIfItsNodeCannotBeReached(t *testing.T) {
	d := startTwoDrivers(t)
	d.local.Node.Kill(t)
	taken, err := harness.BackUpSet(t.Context(), target, backup.Membership{Members: 2, Node: d.local.Node.Name}, d.pods[1].Volume)
	d.local.Node.Start(t)
	harness.Must(t, err)
	wantMixed(t, backup.WhyMixed(harness.ListBackups(t, d.local.Node, taken[0].GetSnapshotId())), "could not reach")
}

func (d twoDrivers) wantEachWhole(taken []*csi.Snapshot) {
	for _, restored := range d.restore(taken) {
		harness.WantOneInstant(d.t, 1, restored)
	}
}

// atTheCut begins a set, and returns while the array holds its request for the snapshot.
func (d twoDrivers) atTheCut() (release func(), finish func() ([]*csi.Snapshot, string)) {
	arrived, release := d.site.Hold("snapshotVolumes")
	finish = d.backUp()
	select {
	case <-arrived:
	case <-time.After(2 * time.Minute):
		d.t.Fatal("the set has not reached its cut")
	}
	return release, finish
}

func wantMixed(t *testing.T, whyMixed, why string) {
	t.Helper()
	if !strings.Contains(whyMixed, why) {
		t.Errorf("the set is mixed because of %q; want %q", whyMixed, why)
	}
}

func TestAPortworxSetIsMixedUnlessItsWritersStayPaused(t *testing.T) {
	t.Parallel()
	b := startBacking(t, portworx.start(t))
	cgroup := harness.NewPodCgroup(t, b.Node.Machine)
	staged := func(claim harness.Claim) *harness.Volume {
		v := b.Volume(t, claim)
		harness.Must(t, v.Stage(t.Context(), b.Node))
		return v
	}
	unused := b.Volume(t, harness.Claim{})
	// whyMixed calls atCut while Portworx holds the request for the volume's snapshot.
	whyMixed := func(v *harness.Volume, atCut func()) string {
		b.AwaitNodes(t)
		var taken []*csi.Snapshot
		finish := b.during(`"`+handle(v)+`"}`, func() (err error) {
			taken, err = harness.BackUpSet(t.Context(), target, backup.Membership{}, v, unused)
			return err
		})
		atCut()
		harness.Must(t, finish())
		return backup.WhyMixed(harness.ListBackups(t, b.Controller, taken[0].GetSnapshotId(), taken[1].GetSnapshotId()))
	}
	v := staged(harness.Claim{})
	want(t, "why a set without pods is mixed", whyMixed(v, func() {}), "")
	wantMixed(t, whyMixed(v, func() { v.Publish(t, b.Node, cgroup.Pod()) }), "given to another pod")
	wantMixed(t, whyMixed(v, func() { cgroup.SetPaused(t, false) }), "another process ended the pause")
	wantMixed(t, whyMixed(b.Volume(t, harness.Claim{}).Mount(t, b.Node).Volume, func() {}), "cgroup")
	wantMixed(t, whyMixed(staged(harness.Claim{Mode: harness.ReadWriteMany}), func() {}), "several nodes")
}

func TestASetIsOneInstantWithARawVolumeOfAnArray(t *testing.T) {
	t.Parallel()
	b := startBacking(t, scaleIO.start(t))
	raw, files := b.Volume(t, harness.Claim{Block: true}).Mount(t, b.Node), b.Volume(t, ext4).Mount(t, b.Node)
	b.AwaitNodes(t)
	writer := harness.Alternate(t, raw, files)
	least := writer.Advance(t)
	taken, err := harness.BackUpSet(t.Context(), target, backup.Membership{}, raw.Volume, files.Volume)
	harness.Must(t, err)
	writer.Stop()
	want(t, "why the set is mixed", backup.WhyMixed(harness.ListBackups(t, b.Controller)), "")
	harness.WantOneInstant(t, least,
		b.Volume(t, harness.Claim{Block: true, FromSnapshot: taken[0].GetSnapshotId()}).Mount(t, b.Node),
		b.Volume(t, harness.Claim{FromSnapshot: taken[1].GetSnapshotId()}).Mount(t, b.Node))
}

// The snapshotter keeps the first creation time that it hears.
func TestAGroupKeepsItsInstantOrFailsUnderANewController(t *testing.T) {
	t.Parallel()
	b := startBacking(t, scaleIO.start(t))
	ids := []string{b.Volume(t, ext4).ID, b.Volume(t, ext4).ID}
	b.AwaitNodes(t)
	told, err := harness.Retry(t.Context(), b.Controller.CreateVolumeGroupSnapshot, &csi.CreateVolumeGroupSnapshotRequest{
		Name: "nightly", SourceVolumeIds: ids, Parameters: map[string]string{"backupTo": target},
	})
	harness.Must(t, err)
	b.replaceController()
	b.AwaitNodes(t)
	for range 2 {
		again, err := b.BackUpGroup(t.Context(), "nightly", target, ids...)
		if t.Log(err); err == nil && !again.GetCreationTime().AsTime().Equal(told.GetGroupSnapshot().GetCreationTime().AsTime()) {
			t.Errorf("the group has moved from %v to %v", told, again)
		}
	}
	harness.Must(t, b.DeleteGroup(t.Context(), told.GetGroupSnapshot()))
}

// Portworx takes a second snapshot of the same name, and the older one is the one that is read.
func TestASetTakesNoSnapshotOfAnEarlierAttempt(t *testing.T) {
	t.Parallel()
	b := startBacking(t, portworx.start(t))
	first, second := b.Volume(t, harness.Claim{}), b.Volume(t, harness.Claim{})
	b.AwaitNodes(t)
	b.site.Overtake(`"` + handle(first) + `"}`)
	_, err := harness.BackUpSet(t.Context(), target, backup.Membership{}, first, second)
	harness.WantCode(t, err, codes.FailedPrecondition, "an earlier attempt's snapshot")
}

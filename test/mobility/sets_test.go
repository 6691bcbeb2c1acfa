package mobility

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
)

// setNode is a node with the target nas, and metrics.
type setNode struct {
	node
	t       *testing.T
	metrics string
}

func startSetNode(t *testing.T) setNode {
	t.Parallel()
	config, _ := directoryTarget(t)
	metrics := harness.FreeAddress()
	n := setNode{startNode(t, "a", config, "--http-endpoint", metrics), t, metrics}
	n.Setup.Size = 16 * harness.MiB
	return n
}

// pods mounts volumes in the two stores by turns.
func (n setNode) pods(count int) (pods []*harness.Target, volumes []*harness.Volume) {
	for i := range count {
		v := n.Volume(n.t, harness.Claim{Parameters: []map[string]string{nil, inOther}[i%2]})
		pods, volumes = append(pods, v.Mount(n.t, n.Node)), append(volumes, v)
	}
	return pods, volumes
}

func (n setNode) records(taken ...*csi.Snapshot) []backup.Backup {
	return harness.ListBackups(n.t, n.Node, idsOf(taken)...)
}

func idsOf(taken []*csi.Snapshot) (ids []string) {
	for _, snapshot := range taken {
		ids = append(ids, snapshot.GetSnapshotId())
	}
	return ids
}

func (n setNode) restoreAll(taken []*csi.Snapshot) (copies []*harness.Target) {
	for _, id := range idsOf(taken) {
		copies = append(copies, n.Volume(n.t, harness.Claim{FromSnapshot: id}).Mount(n.t, n.Node))
	}
	return copies
}

func (n setNode) wantMixed(why string, taken ...*csi.Snapshot) {
	n.t.Helper()
	if got := backup.WhyMixed(n.records(taken...)); !strings.Contains(got, why) || (got == "") != (why == "") {
		n.t.Errorf("the set is mixed because of %q; want %q", got, why)
	}
}

func (n setNode) wantSets(outcome string, count int) {
	n.t.Helper()
	line := fmt.Sprintf("hawser_backup_sets_total{outcome=%q} %d\n", outcome, count)
	if !strings.Contains(harness.Metrics(n.t, n.metrics), line) {
		n.t.Errorf("the metrics lack %q", line)
	}
}

// The set has more members than may upload at once.
func TestASetInTwoStoresIsOneInstant(t *testing.T) { wantSetsOfOneInstant(startSetNode(t), 3) }

// wantSetsOfOneInstant takes sets of these sizes, all at once.
func wantSetsOfOneInstant(n setNode, sizes ...int) {
	t := n.t
	volumes, least := make([][]*harness.Volume, len(sizes)), make([]uint64, len(sizes))
	writers, taken := make([]*harness.Alternation, len(sizes)), make([][]*csi.Snapshot, len(sizes))
	for i, size := range sizes {
		var pods []*harness.Target
		pods, volumes[i] = n.pods(size)
		writers[i] = harness.Alternate(t, pods...)
		least[i] = writers[i].Advance(t)
	}
	harness.Must(t, flight.Each(sizes, func(i, _ int) (err error) {
		set := backup.Membership{Name: fmt.Sprint("set-", i), Node: n.Node.Name}
		for range 3 { // on a busy machine, large sets outlast the patience of one call
			if taken[i], err = harness.BackUpSet(t.Context(), "nas", set, volumes[i]...); !errors.Is(err, harness.ErrGaveUp) {
				break
			}
		}
		return err
	}))
	for _, writer := range writers {
		writer.Stop()
	}
	for i := range sizes {
		n.wantMixed("", taken[i]...)
		harness.WantOneInstant(t, least[i], n.restoreAll(taken[i])...)
	}
	n.wantSets("one-instant", len(sizes))
	n.wantSets("mixed", 0)
}

func TestASetWithOneRawVolumeIsOneInstant(t *testing.T) {
	n := startSetNode(t)
	pods, volumes := n.pods(1)
	raw := n.Volume(t, harness.Claim{Block: true}).Mount(t, n.Node)
	writer := harness.Alternate(t, raw, pods[0])
	least := writer.Advance(t)
	taken, err := harness.BackUpSet(t.Context(), "nas", backup.Membership{}, raw.Volume, volumes[0])
	harness.Must(t, err)
	writer.Stop()
	n.wantMixed("", taken...)
	rawCopy := n.Volume(t, harness.Claim{Block: true, FromSnapshot: taken[0].GetSnapshotId()}).Mount(t, n.Node)
	harness.WantOneInstant(t, least, rawCopy, n.restoreAll(taken[1:])[0])
}

func TestTwoRawVolumesMakeASetMixedAndFailAGroup(t *testing.T) {
	n := startSetNode(t)
	pods, volumes := n.pods(1)
	for range 2 {
		volumes = append(volumes, n.Volume(t, harness.Claim{Block: true}).Mount(t, n.Node).Volume)
	}
	pods[0].Write(t, "files")
	for range 3 { // the third try comes too soon to be made
		_, err := n.BackUpGroup(t.Context(), "nightly", "nas", volumes[1].ID, volumes[2].ID)
		harness.WantCode(t, err, codes.FailedPrecondition, "one instant", "raw block")
	}
	n.wantSets("mixed", 2)
	if left := n.list(t); len(left) > 0 {
		t.Errorf("the failed group has left %+v", left)
	}
	taken, err := harness.BackUpSet(t.Context(), "nas", backup.Membership{}, volumes...)
	harness.Must(t, err)
	n.wantMixed("is a raw block volume", taken...)
	n.restoreAll(taken[:1])[0].Want(t, "files")
	n.wantSets("mixed", 3)
}

func TestASetIsNotJoinedFromAnotherNamespace(t *testing.T) {
	n := startSetNode(t)
	set := backup.Membership{Name: "db", Members: 2}
	first, second, intruder := n.Volume(t, harness.Claim{}), n.Volume(t, harness.Claim{}), n.Volume(t, harness.Claim{})
	for v, namespace := range map[*harness.Volume]string{first: "default", intruder: "other"} {
		_, err := n.Controller.CreateSnapshot(t.Context(), v.MemberRequest("nas", namespace, set))
		harness.WantCode(t, err, codes.Aborted, "with the others of its set")
	}
	taken, err := harness.BackUpSet(t.Context(), "nas", set, first, second)
	harness.Must(t, err)
	n.wantMixed("", taken...)
	if all := n.list(t); len(all) != 2 || all[0].Set.ID != "default/db" {
		t.Errorf("the target has %+v", all)
	}
}

// Unlike these tests' images, directories are backed up from snapshots, which must not share a handle.
func TestAGroupHasASnapshotForEachVolumeOfAStore(t *testing.T) {
	n := startSetNode(t)
	directory := map[string]string{"layout": "directory"}
	contents := map[string]string{}
	for range 2 {
		pod := n.Volume(t, harness.Claim{Parameters: directory}).Mount(t, n.Node)
		pod.Write(t, pod.Volume.Name)
		contents[pod.Volume.ID] = pod.Volume.Name
	}
	group, err := n.BackUpGroup(t.Context(), "", "nas", slices.Collect(maps.Keys(contents))...)
	harness.Must(t, err)
	for _, member := range group.GetSnapshots() {
		restored := n.Volume(t, harness.Claim{FromSnapshot: member.GetSnapshotId(), Parameters: directory})
		restored.Mount(t, n.Node).Want(t, contents[member.GetSourceVolumeId()])
	}
}

func TestTheLifeOfAGroupOfBackups(t *testing.T) {
	n := startSetNode(t)
	a, b, c := n.Volume(t, harness.Claim{}).ID, n.Volume(t, harness.Claim{Parameters: inOther}).ID, n.Volume(t, harness.Claim{}).ID
	group, err := n.BackUpGroup(t.Context(), "nightly", "nas", a, b)
	harness.Must(t, err)
	ids := idsOf(group.GetSnapshots())
	n.Node.Restart(t)
	again, err := n.BackUpGroup(t.Context(), "nightly", "nas", b, a)
	if err != nil || !slices.Equal(idsOf(again.GetSnapshots()), ids) || !again.GetCreationTime().AsTime().Equal(group.GetCreationTime().AsTime()) {
		t.Errorf("asked again, the group is %v and not %v: %v", again, group, err)
	}
	_, err = n.BackUpGroup(t.Context(), "nightly", "nas", a, c)
	harness.WantCode(t, err, codes.AlreadyExists)

	get := func(ids ...string) (*csi.GetVolumeGroupSnapshotResponse, error) {
		return n.Controller.GetVolumeGroupSnapshot(t.Context(),
			&csi.GetVolumeGroupSnapshotRequest{GroupSnapshotId: group.GetGroupSnapshotId(), SnapshotIds: ids})
	}
	if got, err := get(ids...); err != nil || !got.GetGroupSnapshot().GetReadyToUse() {
		t.Errorf("the group is %v: %v", got, err)
	}
	_, err = get(ids[0])
	harness.WantCode(t, err, codes.InvalidArgument)
	if got, err := n.Controller.GetSnapshot(t.Context(), &csi.GetSnapshotRequest{SnapshotId: ids[0]}); err != nil || got.GetSnapshot().GetGroupSnapshotId() != "" {
		t.Errorf("by itself, a member is %v: %v", got, err)
	}
	stranger := ids[0][:strings.LastIndex(ids[0], ".")+1] + strings.Repeat("a", 24)
	_, err = n.Controller.DeleteVolumeGroupSnapshot(t.Context(),
		&csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: group.GetGroupSnapshotId(), SnapshotIds: []string{stranger}})
	harness.WantCode(t, err, codes.InvalidArgument)

	harness.Must(t, n.DeleteSnapshot(t.Context(), ids[0]))
	harness.Must(t, n.DeleteGroup(t.Context(), group))
	_, err = get(ids...)
	harness.WantCode(t, err, codes.NotFound)
	if left := n.list(t); len(left) > 0 {
		t.Errorf("the deleted group has left %+v", left)
	}
}

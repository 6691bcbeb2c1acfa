package bench

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/test/harness"
)

// scene is the size of the volume that is timed, and what else its store holds.
type scene struct {
	name               string
	size               int64
	volumes, snapshots int
}

// BenchmarkEveryCall times each call on an image volume through a controller, in a store on xfs:
// at the usual size, at a thousand times that, and among thousands of volumes or snapshots.
func BenchmarkEveryCall(b *testing.B) {
	for _, s := range []scene{
		{"small", harness.GiB, 0, 0}, {"1TiB", 1024 * harness.GiB, 0, 0},
		{"2000-volumes", harness.GiB, 2000, 0}, {"2000-snapshots", harness.GiB, 20, 2000},
	} {
		b.Run(s.name, func(b *testing.B) {
			store := byHand(b, "xfs", "mkfs.xfs -l size=256m", "8T")
			d := harness.Start(b, harness.Setup{
				Config: "stores: {local: {backend: local, path: " + store + "}}", Channel: harness.Direct,
			})
			s.fill(b, d, store)
			samples := map[string][]float64{}
			for range 3 {
				everyCall(b, d, s.size, func(call string, work func() error) {
					samples[call] = append(samples[call], harness.Timed(b, work))
				})
			}
			b.ReportMetric(0, "ns/op")
			for call, milliseconds := range samples {
				b.ReportMetric(harness.Median(milliseconds), call+"-ms")
			}
			b.ReportMetric(memory(b, d.Node, "VmHWM"), "peak-MiB")
		})
	}
}

// fill gives each volume that gets snapshots 500 extents, as scattered writes would.
func (s scene) fill(b *testing.B, d *harness.Driver, store string) {
	var group errgroup.Group
	group.SetLimit(8)
	for range s.volumes {
		group.Go(func() error {
			v, err := d.Create(b.Context(), harness.Claim{Block: true})
			if err == nil && s.snapshots > 0 {
				err = scatter(filepath.Join(store, strings.TrimPrefix(v.ID, "v1:local:")), v.Size, 500)
			}
			for i := 0; i < s.snapshots/s.volumes && err == nil; i++ {
				_, err = v.Snapshot(b.Context(), "")
			}
			return err
		})
	}
	harness.Must(b, group.Wait())
}

// scatter writes blocks at even distances within the first bytes of a file.
func scatter(path string, bytes, blocks int64) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	for i := int64(0); i < blocks && err == nil; i++ {
		_, err = file.WriteAt(harness.Pattern(harness.NewName("block"), 4096), bytes/blocks/4096*4096*i)
	}
	return errors.Join(err, file.Sync(), file.Close())
}

func everyCall(b *testing.B, d *harness.Driver, size int64, timed func(call string, work func() error)) {
	ctx, claim := b.Context(), harness.Claim{Size: size}
	var v, clone, restored *harness.Volume
	var base, later *csi.Snapshot
	var group *csi.VolumeGroupSnapshot
	capacity := func() error { return second(d.Controller.GetCapacity(ctx, &csi.GetCapacityRequest{})) }

	timed("create", func() (err error) { v, err = d.Create(ctx, claim); return err })
	pod := v.Target(d.Node, harness.Pod{})
	timed("first-stage", func() error { return v.Stage(ctx, d.Node) })
	timed("publish", func() error { return pod.Publish(ctx) })
	timed("stats", func() error { return second(pod.Usage(ctx, csi.VolumeUsage_BYTES)) })
	harness.Must(b, scatter(pod.DataPath(), 16*harness.MiB, 100))
	timed("snapshot", func() (err error) { base, err = v.Snapshot(ctx, ""); return err })
	harness.Must(b, scatter(pod.DataPath(), 16*harness.MiB, 10))
	timed("later-snapshot", func() (err error) { later, err = v.Snapshot(ctx, ""); return err })
	timed("capacity", capacity)
	timed("allocated-blocks", func() error {
		return drain(d.Controller.GetMetadataAllocated(ctx,
			&csi.GetMetadataAllocatedRequest{SnapshotId: later.GetSnapshotId()}))
	})
	timed("changed-blocks", func() error {
		return drain(d.Controller.GetMetadataDelta(ctx, &csi.GetMetadataDeltaRequest{
			BaseSnapshotId: base.GetSnapshotId(), TargetSnapshotId: later.GetSnapshotId(),
		}))
	})
	timed("clone", func() (err error) {
		clone, err = d.Create(ctx, harness.Claim{Size: size, FromVolume: v.ID})
		return err
	})
	timed("restore", func() (err error) {
		restored, err = d.Create(ctx, harness.Claim{Size: size, FromSnapshot: base.GetSnapshotId()})
		return err
	})
	timed("stage", func() error { return clone.Stage(ctx, d.Node) })
	timed("group-snapshot", func() (err error) { group, err = d.SnapshotGroup(ctx, "", v.ID, clone.ID); return err })
	everyList(b, d, later.GetSnapshotId(), timed)
	timed("expand", func() error { return second(v.Expand(ctx, size+size/4)) })
	timed("unpublish", func() error { return pod.Unpublish(ctx) })
	timed("unstage", func() error { return v.CallUnstage(ctx, d.Node) })
	timed("stage-and-grow", func() error { return v.Stage(ctx, d.Node) })
	harness.Must(b, errors.Join(v.CallUnstage(ctx, d.Node), clone.CallUnstage(ctx, d.Node)))
	timed("delete-group", func() error { return d.DeleteGroup(ctx, group) })
	timed("delete-snapshot", func() error { return d.DeleteSnapshot(ctx, base.GetSnapshotId()) })
	timed("delete", func() error { return v.Delete(ctx) })
	harness.Must(b, errors.Join(d.DeleteSnapshot(ctx, later.GetSnapshotId()), clone.Delete(ctx), restored.Delete(ctx)))
}

// everyList asks as the sidecars do: for whole lists, and for one snapshot by its id.
func everyList(b *testing.B, d *harness.Driver, snapshot string, timed func(call string, work func() error)) {
	ctx := b.Context()
	timed("list-volumes", func() error { return second(d.Controller.ListVolumes(ctx, &csi.ListVolumesRequest{})) })
	for call, request := range map[string]*csi.ListSnapshotsRequest{
		"list-snapshots": {}, "find-snapshot": {SnapshotId: snapshot},
	} {
		timed(call, func() error { return second(d.Controller.ListSnapshots(ctx, request)) })
	}
}

func second[T any](_ T, err error) error { return err }

func drain[T any](stream interface{ Recv() (T, error) }, err error) error {
	for err == nil {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

package promises

import (
	"errors"
	"os"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/test/harness"
)

// Kubelet binds a raw volume's target to a path of its own, and asks for stats there.
func TestRawVolumeHasStatsWhereKubeletAsks(t *testing.T) {
	r := start(t)
	v, other := r.Volume(t, harness.Claim{Block: true}), r.Volume(t, harness.Claim{Block: true})
	other.Mount(t, r.Node)
	for _, target := range []*harness.Target{
		v.Mount(t, r.Node), v.Publish(t, r.Node, harness.Pod{Name: "reader", ReadOnly: true}),
	} {
		bound := *target
		bound.Path = r.path(harness.NewName("pod"))
		harness.Must(t, errors.Join(
			os.WriteFile(bound.Path, nil, 0o600), unix.Mount(target.Path, bound.Path, "", unix.MS_BIND, "")))
		t.Cleanup(func() { harness.Must(t, unix.Unmount(bound.Path, 0)) })

		size, err := r.Node.Machine.Size(bound.Path)
		harness.Must(t, err)
		if usage, err := bound.Usage(r.once, csi.VolumeUsage_BYTES); err != nil || usage.GetTotal() != size {
			t.Errorf("got %v and %v, want %d bytes", usage, err, size)
		}
		bound.Volume = other
		if _, err := bound.Usage(r.once, csi.VolumeUsage_BYTES); status.Code(err) != codes.NotFound {
			t.Errorf("for another volume got %v, want NotFound", err)
		}
	}
}

// Kubelet keeps one path for a raw volume, that of the pod which it published last, also after that pod has gone.
func TestRawVolumeGrowsAtThePathOfAPodThatHasGone(t *testing.T) {
	r := start(t)
	v, other := r.Volume(t, harness.Claim{Block: true}), r.Volume(t, harness.Claim{Block: true})
	writer, gone := v.Mount(t, r.Node), v.Publish(t, r.Node, harness.Pod{Name: "gone"})
	other.Mount(t, r.Node)
	harness.Must(t, gone.Unpublish(r.once))
	before, err := r.Node.Machine.Size(writer.Path)
	harness.Must(t, err)
	grow := func(staging string) error {
		_, err := r.Node.NodeExpandVolume(r.once, &csi.NodeExpandVolumeRequest{
			VolumeId: v.ID, VolumePath: gone.Path, StagingTargetPath: staging,
			CapacityRange: &csi.CapacityRange{RequiredBytes: 2 * before},
		})
		return err
	}
	for _, wrong := range []string{"", other.StagingPath(r.Node)} {
		if err := grow(wrong); status.Code(err) != codes.NotFound {
			t.Errorf("with the staging path %q got %v, want NotFound", wrong, err)
		}
	}
	harness.Must(t, grow(v.StagingPath(r.Node)))
	if after, err := r.Node.Machine.Size(writer.Path); err != nil || after != 2*before {
		t.Errorf("got %d bytes and %v, want %d", after, err, 2*before)
	}
}
